"""The `congener` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import congener
from congener.cli.output_options import validate_output_options
from congener.console import run_command
from datamodules.terminal import escape_control_characters

COMMANDS = (
    "add",
    "identify",
    "search",
    "index",
    "evaluate",
    "calibrate",
    "train",
    "info",
    "check",
    "remove",
    "rename",
    "taxonomy",
    "undo",
    "merge",
    "reencode",
    "export",
    "export-model",
    "share",
    "backup",
    "restore",
    "upgrade",
    "serve",
    "demo",
    "reproduce",
    "init",
)
LIGHTNING_COMMANDS = {
    "fit": "Train a model on pairs, as `lightning fit` does.",
    "test": "Measure a collection on one device or many, as `lightning test` does.",
    "validate": "Validate a checkpoint, as `lightning validate` does.",
    "predict": "Identify, search or embed on one device or many, as `lightning predict` does.",
}


class _EscapingParser(argparse.ArgumentParser):
    """Escapes usage errors, which quote arguments that a wildcard may take from file names."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


class _VersionAction(argparse.Action):
    """Prints the version. Unlike argparse's action, it reads the package metadata only then."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        print(f"{parser.prog} {congener.__version__}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. Each sets `run` in its parsed arguments."""
    parser = _EscapingParser(
        prog="congener",
        description="Name organisms from a few reference photos.",
        epilog="Exit status: 0 done; 1 done, but the named photos failed; 2 nothing done.",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"congener.cli.commands.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    for name, summary in LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit code.
    """
    command_line = sys.argv[1:] if argv is None else argv
    if command_line and command_line[0] in LIGHTNING_COMMANDS:
        from congener import lightning_cli

        return lightning_cli.main(None if argv is None else list(argv))
    arguments = build_parser().parse_args(command_line)

    def validate_and_run() -> int:
        validate_output_options(arguments)
        return int(arguments.run(arguments))

    return run_command(validate_and_run)
