"""The disk cache. Entries are verified before use and rebuilt if they are missing or damaged."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from datamodules.errors import CongenerError
from datamodules.records import Record
from retrieval.arrays import ArrayDict
from retrieval.runtime.checksums import matches_manifest, write_manifest

logger = logging.getLogger("congener")

# Part of every entry's directory name. Raise it when an entry's content changes under the same key:
# renamed arrays or graph outputs, another file layout, or a computation that gives other values.
CACHE_VERSION = 6

_OWNER_ONLY_MODE = 0o700
# Smaller arrays are copied into memory, where later damage to their files cannot reach them.
_MIN_MAPPED_BYTES = 16 * 2**20
_MAX_ARRAY_ENTRIES = 3  # in each namespace
_PREFIX_SIGNIFICANT_BITS = 5


def get_cache_directory() -> Path:
    """Return `$CONGENER_CACHE`, or else the platform's user cache directory."""
    return Path(os.environ.get("CONGENER_CACHE") or user_cache_path("congener"))


def get_entry_directory(namespace: str, key: str) -> Path:
    """Return the location of a cache entry, which need not exist.

    Entries of all versions share the namespace, so that eviction also removes outdated ones.

    Args:
        namespace: A path relative to the cache directory.
        key: The entry's key within the namespace.

    Returns:
        A path that depends on `CACHE_VERSION`.
    """
    return get_cache_directory() / namespace / f"v{CACHE_VERSION}-{key}"


def compute_cache_key(*parts: object) -> str:
    """Hash the values that a result depends on.

    Collections also name their stored model files with it, so it ignores `CACHE_VERSION`.

    Args:
        *parts: Values whose `repr` is complete and the same in every process.

    Returns:
        24 hexadecimal digits.
    """
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def get_file_signature(record: Record) -> object:
    """Return a cache key part that changes with a photo's file.

    Args:
        record: A record whose image is a path.

    Returns:
        The resolved path, box, size and mtime, or only the path if the file is inaccessible.
    """
    path = Path(str(record.image)).resolve()
    with suppress(OSError):  # reading the photo will report the error
        status = path.stat()
        return path, record.box, status.st_size, status.st_mtime_ns
    return path


def get_stable_prefix_length(photo_count: int, refit_limit: int) -> int:
    """Return how many of the oldest photos a cached fit uses.

    An expensive fit barely changes with one more photo, so it is repeated only after the
    collection grows by 3 to 6%.

    Args:
        photo_count: The number of photos in the collection.
        refit_limit: The largest count at which every new photo causes a refit.

    Returns:
        `photo_count`, rounded down to five significant bits if it is above `refit_limit`.
    """
    if photo_count <= refit_limit:
        return photo_count
    step = 1 << max(photo_count.bit_length() - _PREFIX_SIGNIFICANT_BITS, 0)
    return photo_count - photo_count % step


def create_namespace(root: Path, namespace: str) -> None:
    """Create a directory in the cache that only its owner can read.

    Args:
        root: The cache directory. An existing one that the user chose keeps its permissions, since
            it may hold other files.
        namespace: The directory's path relative to `root`.
    """
    top_directory = root / Path(namespace).parts[0]
    with _translate_write_errors():
        root.mkdir(_OWNER_ONLY_MODE, parents=True, exist_ok=True)
        top_directory.mkdir(_OWNER_ONLY_MODE, exist_ok=True)
        (root / namespace).mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems have no permissions
        top_directory.chmod(_OWNER_ONLY_MODE)
        if root == user_cache_path("congener"):
            root.chmod(_OWNER_ONLY_MODE)


def load_or_build_directory(
    namespace: str,
    key: str,
    write_files: Callable[[Path], None],
    max_entries: int = 0,
    *,
    unverified: Collection[str] = (),
) -> Path:
    """Return a verified cache entry, building it if it is missing or damaged.

    Args:
        namespace: A path relative to the cache directory.
        key: The entry's name, which must change with anything that its content depends on.
        write_files: Writes the entry's files and subdirectories into an empty directory.
        max_entries: How many of the namespace's newest entries survive a build; 0 keeps all.
        unverified: Relative paths of files whose content the caller verifies as it reads them.

    Returns:
        The entry's directory, with the manifest in it. Callers may write only `unverified` files.
    """
    directory = get_entry_directory(namespace, key)
    if matches_manifest(directory, unverified):
        return directory
    create_namespace(get_cache_directory(), namespace)
    with _translate_write_errors():
        _remove_if_damaged(directory, unverified)
        if not directory.is_dir():
            _build_entry(directory, write_files)
    if max_entries:
        _evict_old_entries(directory, max_entries)
    return directory


def load_or_build_arrays(
    namespace: str, key: str, build: Callable[[], Mapping[str, Any]]
) -> ArrayDict:
    """Return cached arrays, building them if they are missing or damaged.

    Args:
        namespace: A path relative to the cache directory. It keeps its three newest entries.
        key: The entry's name, which must change with anything that the arrays depend on.
        build: Computes the arrays by name.

    Returns:
        Read-only arrays by name. Large ones are memory-mapped.
    """

    def write_arrays(directory: Path) -> None:
        for name, array in build().items():
            np.save(directory / f"{name}.npy", array, allow_pickle=False)

    directory = load_or_build_directory(namespace, key, write_arrays, _MAX_ARRAY_ENTRIES)
    return {path.stem: _load_array(path) for path in directory.glob("*.npy")}


def _load_array(path: Path) -> NDArray[Any]:
    is_large = path.stat().st_size >= _MIN_MAPPED_BYTES
    array = np.asarray(np.load(path, mmap_mode="r" if is_large else None))
    array.flags.writeable = False
    return array


def _build_entry(directory: Path, write_files: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, directory.name)
        temporary_path.mkdir()
        write_files(temporary_path)
        write_manifest(temporary_path)
        try:
            temporary_path.rename(directory)  # atomic, so a kill leaves no partial entry
        except OSError:
            if not directory.is_dir():  # otherwise another process built it first
                raise


def _evict_old_entries(new_entry: Path, max_entries: int) -> None:
    with suppress(OSError):  # another process may be evicting too
        entries = sorted(new_entry.parent.glob("[!.]*"), key=os.path.getmtime)
        for entry in entries[:-max_entries]:
            if entry != new_entry:
                _remove_entry(entry)


def _remove_if_damaged(directory: Path, unverified: Collection[str]) -> None:
    """Verify again under a lock, so that no caller removes the entry that another has rebuilt."""
    if not os.path.lexists(directory):
        return
    from filelock import FileLock

    with FileLock(directory.parent / ".lock"):
        if os.path.lexists(directory) and not matches_manifest(directory, unverified):
            logger.warning(f"rebuilding the damaged or outdated cache entry {directory}")
            _remove_entry(directory)


def _remove_entry(directory: Path) -> None:
    """Rename the entry before deleting it, so that no reader finds a part of it."""
    with (
        tempfile.TemporaryDirectory(
            prefix=".", dir=directory.parent, ignore_cleanup_errors=True
        ) as temporary_directory,
        suppress(FileNotFoundError),  # another process evicted it
    ):
        directory.rename(Path(temporary_directory, directory.name))


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CongenerError(
            f"cannot write to the cache {get_cache_directory()} ({error.strerror}): "
            "free some space, or set CONGENER_CACHE to another directory"
        ) from error
