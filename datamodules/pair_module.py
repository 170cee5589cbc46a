"""The LightningDataModule that yields images, labels and pairs, for any Lightning module."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from datamodules.augmentation import Augmentation
from datamodules.errors import CongenerError, Failure
from datamodules.pairs import Pairs, PairSampler, RowIndices
from datamodules.records import RANKS, Rank, Record
from datamodules.shards import RecordDataModule
from datamodules.sources.reader import read_source
from datamodules.sources.table_records import Reading
from datamodules.splits import Split, Subset
from datamodules.stage_inputs import ImageInputs, StageInputProvider, StageInputs, load_tensor
from datamodules.taxonomy.hierarchy import complete_lineages
from datamodules.taxonomy.names import NameMode

logger = logging.getLogger("congener")

# The training photos of a species that serve as references for the validation photos.
_MAX_VALIDATION_REFERENCES_PER_SPECIES = 6
_DEFAULT_SPLIT = Split()
UNKNOWN_LABEL = -1


class PairBatch(NamedTuple):
    """The batch of one sampler: N photos, and P pairs among them.

    Attributes:
        images: float32 RGB `(N, 3, H, W)` from 0 to 1. A model that opts into caching its frozen
            layers receives their output `(N, ...)` instead.
        labels: For every rank, the index `(N,)` into `PairDataModule.taxa`, or -1 if unknown.
        left: The index `(P,)` into `images` of each pair's first photo.
        right: The index `(P,)` into `images` of each pair's second photo.
        same: Whether each pair `(P,)` is positive: its photos have one taxon of `rank`.
        rank: The rank of the sampler.
        rows: The index `(N,)` of each photo in the data module's records.
        seed: For the remaining randomness of the step, such as dropout.
    """

    images: Tensor
    labels: dict[Rank, Tensor]
    left: Tensor
    right: Tensor
    same: Tensor
    rank: Rank
    rows: Tensor
    seed: int

    @property
    def parent_labels(self) -> Tensor | None:
        """The labels `(N,)` of the rank above `rank`, or None if there is no such rank."""
        higher_ranks = RANKS[RANKS.index(self.rank) + 1 :]
        return self.labels[higher_ranks[0]] if higher_ranks else None


PairLoader: TypeAlias = DataLoader[dict[str, PairBatch]]


class PairDataModule(RecordDataModule):
    """Yields a `PairBatch` for each sampler, by name. It needs neither a Trainer nor a model.

    Training batches have sampled pairs. The other loaders yield each photo once, without
    augmentation, with all pairs in the batch; on several processes, the last may have no photos.

    Args:
        source: A labeled directory, table or dataset.
        samplers: The pair samplers by name. `SiameseLightningModule` needs one for each stage.
        batches: The number of batches in one epoch, over all processes.
        augmentation: The arguments of each albumentations transform, by class name.
        copies: For a stage with frozen layers, the number of cached augmentations of each photo.
        split: Selects the validation photos.
        names: Whether the labels are Latin names or plain classes.
        batch_size: The number of photos in one validation, test or prediction step on one process.
        workers: The number of DataLoader workers for each training process.
        seed: Determines the split, the augmentations and the pairs.
        image_size: H and W, unless the model prepares its own inputs.
        validation_source: The validation photos, in place of a fraction of `source`.
        test_source: The test photos. If there are none, `test` uses the validation photos.
        encoding: The encoding of text tables that are not Unicode, such as `windows-1252`.
        passes: Limits an epoch to the batches that draw each training photo about this often.

    Attributes:
        inputs: The N readable photos that have a species. `setup` sets this and the following.
        taxa: The names of each rank, by label.
        groups: The group id `(N,)` of each row. The split never separates a group.
        is_validation: Whether each row `(N,)` is in the validation set.
        is_test: Whether each row `(N,)` is in the test set.
        training_rows: The indices of the other rows.
        prediction_inputs: Every readable photo of `source`. `setup("predict")` sets only this.
    """

    inputs: StageInputs
    taxa: dict[Rank, list[str]]
    groups: RowIndices
    is_validation: NDArray[np.bool_]
    is_test: NDArray[np.bool_]
    training_rows: RowIndices
    prediction_inputs: StageInputs

    def __init__(
        self,
        source: str,
        samplers: dict[str, PairSampler],
        batches: int = 100,
        augmentation: dict[str, dict[str, Any]] | None = None,
        copies: int = 4,
        split: Split = _DEFAULT_SPLIT,
        names: NameMode = "auto",
        batch_size: int = 64,
        workers: int = 0,
        seed: int = 0,
        image_size: int = 224,
        validation_source: str | None = None,
        test_source: str | None = None,
        encoding: str | None = None,
        passes: float | None = None,
    ) -> None:
        super().__init__(source, names, batch_size, encoding)
        if not samplers or not isinstance(samplers, Mapping):
            raise CongenerError(
                f"data.samplers must map at least one name to a PairSampler, got {samplers!r}"
            )
        for name, value in {"batches": batches, "image_size": image_size}.items():
            if value < 1:
                raise CongenerError(f"data.{name} must be at least 1, got {value}")
        for name, value in {"copies": copies, "workers": workers, "seed": seed}.items():
            if value < 0:
                raise CongenerError(f"data.{name} must be at least 0, got {value}")
        if passes is not None and not passes > 0:
            raise CongenerError(f"data.passes must be positive, got {passes}")
        self.samplers = samplers
        self.passes = passes
        self.batches = batches
        self.augmentation = Augmentation(augmentation or {})
        self.copies = copies
        self.split = split
        self.workers = workers
        self.seed = seed
        self.image_size = image_size
        self.validation_source = validation_source
        self.test_source = test_source
        self._builder: _BatchBuilder | None = None
        self._loaders: dict[str, PairLoader] = {}  # kept, so that their workers start once

    def setup(self, stage: str | None = None) -> None:
        """Read the photos, split them, and prepare the samplers.

        Args:
            stage: Lightning's stage. Test photos are read only for `test` or None.
        """
        if stage == "predict":
            self.prediction_inputs = self._prepare_inputs(self.unlabeled_source.records, copies=0)
            return
        subsets = self._read_subsets(includes_test=stage in ("test", None))
        # These two calls only validate, so that an error precedes the slow preparation.
        self._prepare_samplers(list(subsets), range(len(subsets)))
        self.split.get_group_columns(list(subsets))

        self.inputs = self._prepare_inputs(list(subsets), self.copies)
        records = self.inputs.records
        row_subsets = [subsets[record] for record in records]
        for subset in set(subsets.values()).difference(row_subsets):
            raise CongenerError(f"none of the {subset} photos can be read; {self.failures[-1]}")
        self.groups, self.is_validation = self.split.assign_rows(
            records, self.inputs.digests, row_subsets, self.seed
        )
        self.is_test = np.array(row_subsets) == "test"
        self.training_rows = np.flatnonzero(~self.is_validation & ~self.is_test)
        self._prepare_samplers(records, self.training_rows.tolist())
        self.taxa = _list_taxa(records, self.is_test)
        self._builder = _BatchBuilder(self.inputs, self.samplers, _get_labels(records, self.taxa))
        self._loaders = {}

    def train_dataloader(self) -> PairLoader:
        """Return this process's batches of sampled pairs."""
        builder = self._get_builder()
        batch_count = self._count_epoch_batches()
        dataset = _SampledBatchDataset(builder, batch_count, self.seed)
        is_running = self.trainer is not None and not self.trainer.state.stopped
        sampler = _BatchIndexSampler(
            self.trainer if is_running else None, math.ceil(batch_count / self.world_size)
        )
        return DataLoader(dataset, batch_size=None, sampler=sampler, **self._get_worker_options())

    def val_dataloader(self) -> PairLoader | list[PairLoader]:
        """Return this process's validation photos, or `[]` if the split has none."""
        builder = self._get_builder()
        if not self.is_validation.any():
            return []
        return self._get_cached_loader("validation", builder, np.flatnonzero(self.is_validation))

    def test_dataloader(self) -> PairLoader:  # type: ignore[override]
        """Return this process's test photos, or its validation photos if there are none."""
        builder = self._get_builder()
        rows = np.flatnonzero(self.get_test_mask())
        if not rows.size:
            raise CongenerError("there are no test or validation photos: give data.test_source")
        if not self.is_test.any() and self.global_rank == 0:
            logger.warning("testing on the validation photos: for others, give data.test_source")
        return self._get_cached_loader("test", builder, rows)

    def predict_dataloader(self) -> PairLoader:  # type: ignore[override]
        """Return this process's photos of `source`, in order, with unknown labels and no pairs."""
        if not hasattr(self, "prediction_inputs"):
            self.setup("predict")
        row_count = len(self.prediction_inputs.records)
        labels = dict.fromkeys(RANKS, np.full(row_count, UNKNOWN_LABEL))
        builder = _BatchBuilder(self.prediction_inputs, self.samplers, labels)
        return self._create_fixed_loader(builder, np.arange(row_count))

    def get_reference_loader(self) -> PairLoader:
        """Return this process's references: the first training photos of every species."""
        builder = self._get_builder()
        rows_by_species: dict[str | None, list[int]] = {}
        for row in self.training_rows:
            rows_by_species.setdefault(self.inputs.records[row].lineage.species, []).append(row)
        reference_rows = []
        for rows in rows_by_species.values():
            reference_rows += rows[:_MAX_VALIDATION_REFERENCES_PER_SPECIES]
        return self._get_cached_loader("references", builder, np.array(reference_rows))

    def get_test_mask(self) -> NDArray[np.bool_]:
        """Return whether `test_dataloader` yields each row `(N,)`."""
        return self.is_test if self.is_test.any() else self.is_validation

    def _count_epoch_batches(self) -> int:
        if self.passes is None:
            return self.batches
        photos_per_batch = min(sampler.count_batch_photos() for sampler in self.samplers.values())
        batch_count = math.ceil(self.passes * len(self.training_rows) / photos_per_batch)
        return min(batch_count, self.batches)

    def _get_builder(self) -> _BatchBuilder:
        if self._builder is None:
            self.setup()
        assert self._builder is not None
        return self._builder

    def _read_subsets(self, includes_test: bool) -> dict[Record, Subset]:
        """Return the records that have a species, with the subset that the user assigned."""
        records = _select_labeled_records(self.source.records, "source", self.path)
        subsets = dict(zip(records, self.split.read_subsets(records), strict=True))
        if "training" not in subsets.values():
            raise CongenerError(
                f"data.split.column {self.split.column!r} has no training photo: "
                "set some of its values to `training`"
            )
        locations = dict.fromkeys(records, str(self.path))
        other_sources: dict[Subset, str | None] = {"validation": self.validation_source}
        if includes_test:
            other_sources["test"] = self.test_source
        for subset, path in other_sources.items():
            if path is not None:
                source = read_source(path, Reading(names=self.names, encoding=self.encoding))
                self._add_failures(source.failures)
                records = _select_labeled_records(source.records, f"{subset}_source", path)
                subsets |= dict.fromkeys(records, subset)
                locations |= dict.fromkeys(records, str(path))
        lineages = complete_lineages((record.lineage, path) for record, path in locations.items())
        return {
            replace(record, lineage=lineages[record.lineage]): subset
            for record, subset in subsets.items()
            if includes_test or subset != "test"
        }

    def _prepare_inputs(self, records: Sequence[Record], copies: int) -> StageInputs:
        model: object = self.trainer.lightning_module if self.trainer else None
        inputs: StageInputs
        if isinstance(model, StageInputProvider):
            if self.samplers.keys() != set(model.stages):
                raise CongenerError(
                    f"data.samplers has {', '.join(self.samplers)} and model.stages has "
                    f"{', '.join(model.stages)}: give each stage a sampler of the same name"
                )
            inputs = model.prepare_inputs(records, self.augmentation, copies, self.seed)
        else:
            inputs = ImageInputs.from_records(records, self.image_size, self.augmentation)
            if inputs.failures and self.global_rank == 0:
                logger.warning(f"{inputs.failures[0]} ({len(inputs.failures)} in data.failures)")
        self._add_failures(inputs.failures)
        return inputs

    def _add_failures(self, failures: Sequence[Failure]) -> None:
        """Append the failures that an earlier `setup` has not."""
        known_failures = set(self.failures)
        self.failures += [failure for failure in failures if failure not in known_failures]

    def _prepare_samplers(self, records: Sequence[Record], rows: Sequence[int]) -> None:
        for sampler in self.samplers.values():
            sampler.prepare({row: records[row].lineage for row in rows})

    def _get_cached_loader(self, name: str, builder: _BatchBuilder, rows: RowIndices) -> PairLoader:
        if name not in self._loaders:
            # In taxonomic order, a batch has positive pairs at every rank.
            order = np.lexsort([builder.labels[rank][rows] for rank in RANKS])
            self._loaders[name] = self._create_fixed_loader(builder, rows[order])
        return self._loaders[name]

    def _create_fixed_loader(self, builder: _BatchBuilder, rows: RowIndices) -> PairLoader:
        batch_rows = [rows[batch] for batch in self.get_rank_batches(len(rows))]
        dataset = _FixedBatchDataset(builder, batch_rows)
        # A Trainer replaces a sampler of any other class, and so would shard the batches again.
        sampler: DistributedSampler[int] = DistributedSampler(dataset, 1, 0, shuffle=False)
        # An item is a batch. Unlike batch_size=None, this draws no warning from `predict`.
        return DataLoader(
            dataset, sampler=sampler, collate_fn=itemgetter(0), **self._get_worker_options()
        )

    def _get_worker_options(self) -> dict[str, Any]:
        # The encoders' threads make this process unsafe to fork, so workers are spawned, once.
        return {
            "num_workers": self.workers,
            "multiprocessing_context": "spawn" if self.workers else None,
            "persistent_workers": self.workers > 0,
        }


def _select_labeled_records(records: Sequence[Record], parameter: str, path: str) -> list[Record]:
    labeled_records = [record for record in records if record.lineage.species]
    if not labeled_records:
        raise CongenerError(
            f"data.{parameter} {path} names no species: give a table with a species column, "
            "or a folder for each species"
        )
    return labeled_records


def _list_taxa(records: Sequence[Record], is_test: NDArray[np.bool_]) -> dict[Rank, list[str]]:
    """Sort the names of each rank. Those only in the test set come last, so labels are stable."""
    taxa = {}
    for rank in RANKS:
        names = np.array([record.lineage.get_taxon(rank) or "" for record in records])
        sorted_names = np.unique(names[~is_test]).tolist() + np.unique(names[is_test]).tolist()
        taxa[rank] = [name for name in dict.fromkeys(sorted_names) if name]
    return taxa


def _get_labels(
    records: Sequence[Record], taxa: Mapping[Rank, Sequence[str]]
) -> dict[Rank, RowIndices]:
    labels = {}
    for rank, names in taxa.items():
        label_by_name: dict[str | None, int] = {name: label for label, name in enumerate(names)}
        labels[rank] = np.array(
            [label_by_name.get(record.lineage.get_taxon(rank), UNKNOWN_LABEL) for record in records]
        )
    return labels


@dataclass(frozen=True)
class _BatchBuilder:
    inputs: StageInputs
    samplers: Mapping[str, PairSampler]
    labels: Mapping[Rank, RowIndices]

    def build_batch(
        self, name: str, pairs: Pairs, step_seed: int = 0, photo_seeds: RowIndices | None = None
    ) -> PairBatch:
        rows, left, right, same = pairs
        return PairBatch(
            images=load_tensor(self.inputs, name, rows, photo_seeds),
            labels={rank: torch.from_numpy(labels[rows]) for rank, labels in self.labels.items()},
            left=torch.from_numpy(left),
            right=torch.from_numpy(right),
            same=torch.from_numpy(same),
            rank=self.samplers[name].rank,
            rows=torch.from_numpy(rows),
            seed=step_seed,
        )


@dataclass(frozen=True)
class _SampledBatchDataset(Dataset[dict[str, PairBatch]]):
    """An unbounded dataset. A batch depends only on the seed and its index, not on the process."""

    builder: _BatchBuilder
    batches_per_epoch: int
    seed: int

    def __getitem__(self, index: int) -> dict[str, PairBatch]:
        rng = np.random.default_rng([self.seed, index])
        batch = {}
        for name, sampler in self.builder.samplers.items():
            pair_count = max(round(sampler.pairs / self.batches_per_epoch), 2)
            pairs = Pairs(*sampler.draw(pair_count, rng))
            seeds = rng.integers(2**31, size=1 + len(pairs.rows))
            batch[name] = self.builder.build_batch(name, pairs, int(seeds[0]), seeds[1:])
        return batch


class _BatchIndexSampler(DistributedSampler[int]):
    """This process's batch indices. A Trainer would shard a sampler of another base class again.

    With a Trainer, they follow `global_step`, so a resumed run gets the same. Without one, each
    iteration is the next epoch.
    """

    def __init__(self, trainer: Trainer | None, batch_count: int) -> None:
        super().__init__(range(batch_count), 1, 0, shuffle=False)  # type: ignore[arg-type]
        self._trainer = trainer

    def __iter__(self) -> Iterator[int]:
        # A generator, because a DataLoader with workers discards its first iterator unused.
        trainer = self._trainer
        if trainer is None:
            self.epoch += 1
            yield from range((self.epoch - 1) * len(self), self.epoch * len(self))
            return
        completed_count = trainer.global_step * trainer.accumulate_grad_batches
        for index in range(completed_count, completed_count + len(self)):
            yield index * trainer.world_size + trainer.global_rank


@dataclass(frozen=True)
class _FixedBatchDataset(Dataset[dict[str, PairBatch]]):
    """Fixed batches without augmentation, with all pairs of photos whose taxon is known."""

    builder: _BatchBuilder
    batch_rows: Sequence[RowIndices]

    def __len__(self) -> int:
        return len(self.batch_rows)

    def __getitem__(self, index: int) -> dict[str, PairBatch]:
        rows = self.batch_rows[index]
        batch = {}
        for name, sampler in self.builder.samplers.items():
            labels = self.builder.labels[sampler.rank][rows]
            labeled_indices = np.flatnonzero(labels != UNKNOWN_LABEL)
            left, right = labeled_indices[np.array(np.triu_indices(len(labeled_indices), 1))]
            pairs = Pairs(rows, left, right, same=labels[left] == labels[right])
            batch[name] = self.builder.build_batch(name, pairs)
        return batch
