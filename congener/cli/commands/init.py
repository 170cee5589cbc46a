"""Copy the configs for training and testing into a folder, to use and to edit."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from congener.shipped_configs import CONFIG_DIRECTORY
from datamodules.errors import CongenerError
from datamodules.paths import write_atomically

logger = logging.getLogger("congener")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `congener init` to `parser`."""
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), help="where `configs` goes; default: here"
    )


def run(arguments: Namespace) -> int:
    """Run `congener init` with the parsed `arguments`, and return the exit code."""
    for config_path in sorted(CONFIG_DIRECTORY.rglob("*.yaml")):
        output_path = arguments.folder / "configs" / config_path.relative_to(CONFIG_DIRECTORY)
        try:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            if output_path.exists() or output_path.is_symlink():
                logger.info(f"kept your {output_path}")
            else:
                with write_atomically(output_path) as temporary_path:
                    temporary_path.write_bytes(config_path.read_bytes())
                logger.info(f"wrote {output_path}")
        except OSError as error:
            raise CongenerError(
                f"cannot write {output_path} ({error.strerror}): "
                "give a folder that you can write to"
            ) from error
    return 0
