"""Profiles set the size of a reproduction. configs/reproduce/profiles has the built-in three."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from congener.shipped_configs import CONFIG_DIRECTORY
from datamodules.errors import CongenerError
from retrieval.config.loading import read_config, validate_config

_MAX_CLASS_NUMBER = 10**4  # bounds the memory that a mistyped range takes


@dataclass(frozen=True)
class Profile:
    """The keys of a profile file.

    Attributes:
        departures: How the profile differs from the papers, as the report states it.
        fit: The configs that train the paper's Siamese networks.
        backbone: A config of the paper's method on congener's backbone, for a row of Table 6.
        search: The config of the paper's search method.
        recipe: A recipe that replaces congener's default.
        queries: The maximum query count per species.
        most_photos: The maximum reference count per species in the imbalanced split.
        searches: The maximum search query count per dataset.
        classes: The CUB classes to use, such as `1-14,36`.
        drawn: Whether the synthetic herbarium replaces every dataset.
        seed: Seeds the splits and the training.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid", "coerce_numbers_to_str": True}

    departures: str
    fit: tuple[Path, ...]
    search: Path
    backbone: Path | None = None
    recipe: Path | None = None
    queries: int = 15
    most_photos: int = 382
    searches: int | None = None
    classes: str | None = None
    drawn: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        """Validate the counts and the class list."""
        for name in ("queries", "most_photos", "searches"):
            count = getattr(self, name)
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, got {count}")
        if self.classes:
            parse_class_numbers(self.classes)


def read_profile(name: str) -> Profile:
    """Read and validate a profile.

    Args:
        name: The name of a built-in profile, or the path of a YAML file.

    Returns:
        The profile, with its paths resolved relative to its file.

    Raises:
        CongenerError: If the profile does not exist or is invalid.
    """
    built_in_path = CONFIG_DIRECTORY / "reproduce" / "profiles" / f"{name}.yaml"
    path = built_in_path if built_in_path.is_file() else Path(name)
    if not path.is_file():
        raise CongenerError(f"there is no profile {name!r}: give smoke, default, paper or a file")
    profile = validate_config(Profile, read_config(path), path, "reproduction")
    return replace(
        profile,
        fit=tuple((path.parent / config_path).resolve() for config_path in profile.fit),
        search=(path.parent / profile.search).resolve(),
        backbone=(path.parent / profile.backbone).resolve() if profile.backbone else None,
        recipe=(path.parent / profile.recipe).resolve() if profile.recipe else None,
    )


def parse_class_numbers(text: str) -> set[int]:
    """Parse a list of class numbers.

    Args:
        text: Numbers and inclusive ranges in either direction, such as `1-14,36`.

    Returns:
        The numbers.

    Raises:
        CongenerError: If `text` has another form.
    """
    numbers: set[int] = set()
    for part in text.split(","):
        try:
            bounds = [int(bound) for bound in re.split("[-–]", part, maxsplit=1)]
        except ValueError as error:
            raise CongenerError(
                f"classes must be numbers and ranges, got {text!r}; write it as 1-14,36"
            ) from error
        numbers.update(range(min(bounds), min(max(bounds), _MAX_CLASS_NUMBER) + 1))
    return numbers
