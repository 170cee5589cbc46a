"""The location of the configs that are installed with the package."""

from importlib.resources import files
from pathlib import Path

CONFIG_DIRECTORY = Path(str(files("congener.configs")))
