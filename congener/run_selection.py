"""Selection of the output directory of a subcommand, before anything is written to it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

from datamodules.paths import expand_path
from lightning_modules.run_directory import (
    CHECKPOINT_DIRECTORY,
    MODEL_DIRECTORY,
    TRAINED_MODEL_DIRECTORY,
    DirectoryInUseError,
    is_inside,
    lock_directory,
)

logger = logging.getLogger("congener")

# The values in the shipped configs. The user did not choose them, so they can be numbered.
_DEFAULT_DIRECTORIES = tuple(
    Path("runs", name) for name in ("default", "gpu", "projection", "paper_two_view")
)
_SWEEP_DIRECTORY = Path("runs/sweep")
# Other arguments, such as a run's name, may equal the directory's name by coincidence.
_PATH_ARGUMENT_SUFFIXES = ("dir", "directory", "folder", "path", "file")
# Not the lock of PrepareRunDirectory, which takes its own later, perhaps in a child process.
_LOCK_FILE = ".command.lock"


def get_configured_directory(config: Namespace) -> Path:
    """Read the run directory from a config.

    Args:
        config: The parsed config of `fit`.

    Returns:
        `trainer.default_root_dir`, as the Trainer interprets it.
    """
    return expand_path(config.trainer.default_root_dir or ".")


def reserve_run_directory(config: Namespace, is_explicit: bool, stack: ExitStack) -> Path:
    """Select and lock the output directory of a fit.

    Args:
        config: The parsed config of `fit`.
        is_explicit: Whether the command line has `--trainer.default_root_dir`.
        stack: Receives the lock.

    Returns:
        The configured directory. For a default or sweep directory that is in use, the first free
        one of `NAME-2`, `NAME-3`, ...; a resumed fit keeps its checkpoint's directory.

    Raises:
        DirectoryInUseError: The user named a directory that is in use.
    """
    directory = get_configured_directory(config)
    checkpoint_path = None if config.ckpt_path is None else str(config.ckpt_path)
    if directory == _SWEEP_DIRECTORY or os.environ.get("WANDB_SWEEP_ID"):
        return _reserve_numbered_directory(directory, checkpoint_path, stack)
    if directory in _DEFAULT_DIRECTORIES and not is_explicit:
        resumed_directory = _find_resumed_directory(directory, checkpoint_path)
        if resumed_directory is None:
            return _reserve_numbered_directory(directory, checkpoint_path, stack)
        directory = resumed_directory
    _reserve_directory(directory, checkpoint_path, stack)
    return directory


def _find_resumed_directory(directory: Path, checkpoint_path: str | None) -> Path | None:
    if checkpoint_path == "last":  # Lightning's keyword, not a path
        return directory
    if checkpoint_path and Path(checkpoint_path).is_file():
        parent = Path(checkpoint_path).parent
        if parent.name == CHECKPOINT_DIRECTORY:
            return parent.parent
    return None


def _reserve_numbered_directory(base: Path, checkpoint_path: str | None, stack: ExitStack) -> Path:
    directory = base
    prefix = base if base.name else base / "run"
    for number in count(2):
        try:
            _reserve_directory(directory, checkpoint_path, stack)
            break
        except DirectoryInUseError:
            directory = Path(f"{prefix}-{number}")
    if directory != base:
        logger.warning(f"{base} belongs to another fit, so this fit writes to {directory}")
    return directory


def _reserve_directory(directory: Path, checkpoint_path: str | None, stack: ExitStack) -> None:
    with ExitStack() as attempt:
        lock_directory(directory, _LOCK_FILE, attempt)
        checkpoints = sorted(directory.glob(f"{CHECKPOINT_DIRECTORY}/*.ckpt"))
        models = (directory / name for name in (MODEL_DIRECTORY, TRAINED_MODEL_DIRECTORY))
        has_results = checkpoints or any(path.exists() for path in models)
        if has_results and not _is_resumed(directory, checkpoint_path):
            hint = f", or resume that fit with --ckpt_path {checkpoints[-1]}" if checkpoints else ""
            raise DirectoryInUseError(
                f"{directory} holds the output of an earlier fit: "
                f"give --trainer.default_root_dir a new directory{hint}"
            )
        stack.push(attempt.pop_all())


def _is_resumed(directory: Path, checkpoint_path: str | None) -> bool:
    if checkpoint_path in (None, "hpc"):  # a requeued SLURM job resumes by itself
        return SLURMEnvironment.detect() and any(directory.glob("hpc_ckpt_*.ckpt"))
    return checkpoint_path == "last" or is_inside(checkpoint_path, directory)


def redirect_outputs(config: Namespace, directory: Path, config_paths: Sequence[str]) -> bool:
    """Point the trainer, its loggers, callbacks and profiler at a run directory.

    Paths under the configured directory are rewritten. So are those that the `config.yaml` of an
    earlier run, given as `--config`, has under that run's directory.

    Args:
        config: The parsed config of `fit`, which is modified.
        directory: The result of `reserve_run_directory`.
        config_paths: The values of `--config`.

    Returns:
        Whether `config` changed.
    """
    configured_directory = get_configured_directory(config)
    old_directories = [configured_directory, *_read_saved_directories(config_paths)]
    changed = configured_directory != directory
    if changed:
        config.trainer.default_root_dir = str(directory)
    components = (config.trainer.logger, config.trainer.callbacks, config.trainer.profiler)
    return _rebase_components(components, old_directories, directory) or changed


def redirect_evaluation_logs(
    config: Namespace, subcommand: str, config_paths: Sequence[str]
) -> None:
    """Keep the loggers and the profiler of `validate`, `test` or `predict` out of a fit's files.

    Their paths under a fit's directory move to the first free one of `SUBCOMMAND`, `SUBCOMMAND-2`,
    ... under `trainer.default_root_dir`.

    Args:
        config: The parsed config of the subcommand, which is modified.
        subcommand: Its name.
        config_paths: The values of `--config`.
    """
    root_directory = get_configured_directory(config)
    fit_directories = [
        directory
        for directory in (root_directory, *_read_saved_directories(config_paths))
        if (directory / _LOCK_FILE).exists() or (directory / CHECKPOINT_DIRECTORY).is_dir()
    ]
    names = chain([subcommand], (f"{subcommand}-{number}" for number in count(2)))
    name = next(name for name in names if not os.path.lexists(root_directory / name))
    components = (config.trainer.logger, config.trainer.profiler)
    _rebase_components(components, fit_directories, root_directory / name)


def _rebase_components(
    components: Iterable[object], old_directories: Sequence[Path], directory: Path
) -> bool:
    """Apply `_rebase_path` to the path arguments of `components`, and return whether any moved."""
    changed = False
    for arguments in _iterate_init_args(components):
        for key, value in list(arguments.items()):
            if isinstance(value, str) and key.endswith(_PATH_ARGUMENT_SUFFIXES):
                arguments[key] = _rebase_path(value, old_directories, directory)
                changed |= arguments[key] != value
    return changed


def _read_saved_directories(config_paths: Sequence[str]) -> Iterator[Path]:
    for path in map(expand_path, config_paths):
        if os.path.isfile(path):  # noqa: PTH113, as Path's fails on a long inline config
            trainer = (yaml.safe_load(path.read_bytes()) or {}).get("trainer") or {}
            if trainer.get("default_root_dir"):
                yield expand_path(trainer["default_root_dir"])


def _iterate_init_args(components: Iterable[object]) -> Iterator[Namespace]:
    for value in components:
        for component in value if isinstance(value, list) else [value]:
            if isinstance(component, Namespace) and "init_args" in component:
                yield component.init_args


def _rebase_path(value: str, old_directories: Sequence[Path], directory: Path) -> str:
    """Return `value` moved to `directory`, if it is a path under one of `old_directories`."""
    path = expand_path(value)
    # Every relative string is under ".". The innermost directory decides.
    parents = [
        old for old in (*old_directories, directory) if old.parts and path.is_relative_to(old)
    ]
    parent = max(parents, key=lambda old: len(old.parts), default=directory)
    return value if parent == directory else str(directory / path.relative_to(parent))
