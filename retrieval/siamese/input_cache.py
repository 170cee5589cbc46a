"""The inputs of the twins: views cropped as `identify` crops them, or frozen-layer features.

Decoding, cropping and the frozen layers run once. Their results are cached in one directory for
each chunk of photos, so processes share the work, an interrupted run keeps it, and the dataset
need not fit in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.augmentation import Augmentation
from datamodules.errors import Failure, PhotoError
from datamodules.pairs import RowIndices
from datamodules.records import Record
from datamodules.stage_inputs import create_unreadable_error
from retrieval.arrays import ArrayDict
from retrieval.config.recipe import ViewConfig
from retrieval.embedding.embedder import Embedder
from retrieval.embedding.views import LocalizedSpecimen
from retrieval.runtime.cache import compute_cache_key, get_file_signature, load_or_build_directory
from retrieval.runtime.executor import LoadedRecord, map_records
from retrieval.runtime.progress import track_chunks
from retrieval.siamese.twins import Twin

_CHUNK_SIZE = 128  # photos in one cache directory
_FROZEN_PREFIX = "frozen."  # of the arrays of views that no stage trains
_MAX_OPEN_ARRAYS = 128  # each memory map holds a file descriptor


class _ChunkRow(NamedTuple):
    directory: Path
    row: int  # among the readable photos of the chunk


@dataclass(frozen=True)
class _AugmentedSpecimen(LocalizedSpecimen):
    augment: Callable[[NDArray[np.uint8]], NDArray[np.uint8]] = field(kw_only=True)

    def crop_view(self, view: ViewConfig) -> NDArray[np.uint8]:
        return self.augment(super().crop_view(view))


@dataclass
class CachedInputs:
    """The readable photos, by row. It holds no model, so it can be sent to DataLoader workers.

    Attributes:
        pixel_stages: The stages that take crops. The others take features.
        augmentation: Applied to those crops.
        records: The record of each row.
        digests: The photo digest of each row.
        failures: The photos that could not be read. They have no row.
        locations: Where the cached arrays of each row are.
    """

    pixel_stages: Sequence[str]
    augmentation: Augmentation
    records: list[Record] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    locations: list[_ChunkRow] = field(default_factory=list)

    def load_batch(
        self, stage: str, rows: RowIndices, seeds: RowIndices | None = None
    ) -> NDArray[Any]:
        """Load the inputs of one stage.

        Args:
            stage: The stage name.
            rows: Indices `(B,)` into `records`.
            seeds: Augmentation seeds `(B,)`, or None for no augmentation. For cached features, a
                seed selects one of the cached copies.

        Returns:
            uint8 views `(B, size, size, 3)`, or features `(B, ...)`.
        """
        row_seeds = [None] * len(rows) if seeds is None else seeds.tolist()
        inputs = []
        for row, seed in zip(rows, row_seeds, strict=True):
            if stage in self.pixel_stages:
                crop = np.array(self._read_row(f"stage.{stage}", row))
                inputs.append(crop if seed is None else self.augmentation(crop, seed))
            else:
                copies = self._read_row(f"stage.{stage}", row)
                inputs.append(copies[0 if seed is None else seed % len(copies)])
        return np.stack(inputs)

    def load_frozen_embeddings(self, row: int) -> ArrayDict:
        """Load one photo's embeddings in the views that no stage trains.

        Args:
            row: An index into `records`.

        Returns:
            Vectors `(D,)` by key, as a collection stores them.
        """
        paths = sorted(self.locations[row].directory.glob(f"{_FROZEN_PREFIX}*.npy"))
        return {
            path.stem.removeprefix(_FROZEN_PREFIX): self._read_row(path.stem, row) for path in paths
        }

    def _read_row(self, array_name: str, row: int) -> NDArray[Any]:
        location = self.locations[row]
        values: NDArray[Any] = _map_array(location.directory / f"{array_name}.npy")[location.row]
        return values


@dataclass(frozen=True)
class InputCacheBuilder:
    """Computes and caches the crops and frozen-layer features of photos.

    Attributes:
        embedder: The embedder of the twins' untrained views, and of any frozen views.
        twins: The twins, by stage name.
        augmentation: Generates the augmented copies.
        copies: The number of augmented copies to cache, in addition to the original.
        seed: Determines the augmented copies, together with each photo's digest and frame.
    """

    embedder: Embedder
    twins: Mapping[str, Twin]
    augmentation: Augmentation
    copies: int
    seed: int

    def fill_cache(self, records: Sequence[Record], rank: int = 0, process_count: int = 1) -> None:
        """Build the missing chunks among those assigned to one process.

        Args:
            records: All photos, in the same order in every process.
            rank: The index of this process among those that share the cache.
            process_count: The number of processes that share the cache.
        """
        chunks = _split_into_chunks(records)[rank::process_count]
        assigned_records = [record for chunk in chunks for record in chunk]
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)  # map_records already runs a batch on every core
        try:
            # Only the last chunk can be short, so these slices are the same chunks.
            for rows in track_chunks(len(assigned_records), _CHUNK_SIZE, "preparing"):
                self._load_or_build_chunk(assigned_records[rows])
        finally:
            torch.set_num_threads(thread_count)

    def load_inputs(self, records: Sequence[Record]) -> CachedInputs:
        """Open the cached chunks, and build any that are missing.

        Args:
            records: All photos, in the order that `fill_cache` received.

        Returns:
            The inputs of the readable photos.

        Raises:
            CongenerError: No photo is readable.
        """
        pixel_stages = [stage for stage, twin in self.twins.items() if not twin.trunk]
        inputs = CachedInputs(pixel_stages, self.augmentation)
        _map_array.cache_clear()  # an earlier run may have mapped files that were rebuilt since
        for chunk in _split_into_chunks(records):
            directory = self._load_or_build_chunk(chunk)
            errors = np.load(directory / "errors.npy").tolist()
            readable_records = []
            for record, error in zip(chunk, errors, strict=True):
                if error:
                    inputs.failures.append(Failure(record.name, error))
                else:
                    readable_records.append(record)
            if readable_records:
                inputs.records += readable_records
                inputs.digests += np.load(directory / "digest.npy").tolist()
                inputs.locations += [
                    _ChunkRow(directory, row) for row in range(len(readable_records))
                ]
        if not inputs.records:
            raise create_unreadable_error(inputs.failures)
        return inputs

    def _load_or_build_chunk(self, chunk: Sequence[Record]) -> Path:
        trunks = {stage: twin.trunk for stage, twin in self.twins.items()}
        # Without copies, runs that differ in augmentation or seed share the entry.
        has_copies = self.copies and any(trunks.values())
        augmentation_key = (self.augmentation, self.copies, self.seed) if has_copies else None
        signatures = [get_file_signature(record) for record in chunk]
        key = compute_cache_key(self.embedder.model.identity, trunks, augmentation_key, signatures)
        return load_or_build_directory("training", key, partial(self._write_chunk, chunk))

    def _write_chunk(self, chunk: Sequence[Record], directory: Path) -> None:
        errors = []  # one for each record; empty for a readable photo
        photo_arrays = []
        for _, result in map_records(chunk, self._process_batch, self.embedder.device):
            if isinstance(result, PhotoError):
                errors.append(str(result))
            else:
                errors.append("")
                photo_arrays.append(result)
        np.save(directory / "errors.npy", errors)
        if photo_arrays:
            for name in photo_arrays[0]:
                stacked = np.stack([arrays[name] for arrays in photo_arrays])
                np.save(directory / f"{name}.npy", stacked)

    def _process_batch(self, batch: list[LoadedRecord]) -> list[ArrayDict]:
        """Return the arrays to cache for each photo. Features have the shape `(copies, ...)`."""
        specimens = self.embedder.localize([(photo, frame) for _, photo, frame in batch])
        frozen_names = [name for name in self.embedder.recipe.views if name not in self.twins]
        frozen_embeddings = self.embedder.embed(specimens, frozen_names)
        photo_arrays: list[ArrayDict] = []
        for index, specimen in enumerate(specimens):
            specimen.photo.crop_resized(specimen.frame, (1, 1))  # decoding detects a damaged file
            arrays = {"digest": np.array(specimen.photo.digest)}
            for key, values in frozen_embeddings.items():
                arrays[_FROZEN_PREFIX + key] = values[index]
            photo_arrays.append(arrays)
        copies = [copy for specimen in specimens for copy in self._create_copies(specimen)]
        for stage, twin in self.twins.items():
            if twin.trunk:
                inputs = np.split(twin.run_trunk(copies, self.embedder, stage), len(batch))
            else:
                inputs = [specimen.crop_view(twin.view) for specimen in specimens]
            for arrays, values in zip(photo_arrays, inputs, strict=True):
                arrays[f"stage.{stage}"] = values
        return photo_arrays

    def _create_copies(self, specimen: LocalizedSpecimen) -> list[LocalizedSpecimen]:
        """Return `specimen`, followed by its augmented copies."""
        entropy = [self.seed, int(specimen.photo.digest, 16), *specimen.frame]
        copies = [specimen]
        for seed in np.random.SeedSequence(entropy).generate_state(self.copies).tolist():
            augment = partial(self.augmentation, seed=seed)
            copies.append(_AugmentedSpecimen(**vars(specimen), augment=augment))
        return copies


@lru_cache(maxsize=_MAX_OPEN_ARRAYS)
def _map_array(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, mmap_mode="r"))


def _split_into_chunks(records: Sequence[Record]) -> list[Sequence[Record]]:
    return [records[start : start + _CHUNK_SIZE] for start in range(0, len(records), _CHUNK_SIZE)]
