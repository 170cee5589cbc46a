"""The grouped, stratified split of photos into training and validation sets."""

from __future__ import annotations

import csv
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from datamodules.errors import CongenerError
from datamodules.missing import parse_identifier
from datamodules.pairs import RowIndices
from datamodules.records import Record
from datamodules.tables.table import normalize_header

Subset: TypeAlias = Literal["training", "validation", "test"]

_MIN_CALIBRATION_PHOTOS = 20  # a collection sets no thresholds on fewer
_SAFE_CALIBRATION_PHOTOS = 24  # since near-duplicates among them count once
_SUBSET_BY_VALUE: dict[str, Subset] = {
    "train": "training",
    "training": "training",
    "dev": "validation",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Split:
    """A training/validation split that never separates an observation or duplicate files.

    Args:
        share: The fraction of photos to validate on. 0 disables validation.
        most: The maximum number of photos to validate on.
        least: Raises `share` to reach this many photos, but at most to a third; or to two thirds
            where that is needed for 24 photos, which suffice to set a collection's thresholds.
        hold_out: With `species`, validation has only species that training never sees.
        group_by: A column, such as photographer or site, whose values also stay on one side.
        column: A column whose values are `training`, `validation` or `test`. If it or a validation
            source gives validation photos, `share` and `most` do not apply.
    """

    share: float = 1 / 6
    most: int = 2000
    hold_out: Literal["photos", "species"] = "photos"
    group_by: str | None = None
    column: str | None = None
    least: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.share < 1:
            raise CongenerError(
                f"data.split.share must be at least 0 and under 1, got {self.share}"
            )
        for name, count in {"most": self.most, "least": self.least}.items():
            if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
                raise CongenerError(
                    f"data.split.{name} must be an integer of at least 0, got {count!r}"
                )
        if self.hold_out not in ("photos", "species"):
            raise CongenerError(
                f"data.split.hold_out must be photos or species, got {self.hold_out!r}"
            )

    def read_subsets(self, records: Sequence[Record]) -> list[Subset]:
        """Read the split column.

        Args:
            records: N records.

        Returns:
            The subset of each record. Without `column`, all are `training`.

        Raises:
            CongenerError: The column is missing, or a value names no subset.
        """
        if not self.column:
            return ["training"] * len(records)
        subsets = []
        for record, value in zip(
            records, _read_column(records, self.column, "column"), strict=True
        ):
            subset = _SUBSET_BY_VALUE.get(str(value).strip().casefold())
            if subset is None:
                raise CongenerError(
                    f"data.split.column: {record.name} has {value or ''!r} in {self.column!r}; "
                    "give training, validation or test"
                )
            subsets.append(subset)
        return subsets

    def assign_rows(
        self,
        records: Sequence[Record],
        digests: Sequence[str],
        subsets: Sequence[Subset],
        seed: int,
    ) -> tuple[RowIndices, NDArray[np.bool_]]:
        """Complete and check the split that the user assigned.

        Args:
            records: N records.
            digests: The digest of each record's photo.
            subsets: The assigned subset of each record. If none is `validation`, some of the
                `training` records are selected.
            seed: Determines that selection, which the test records do not affect.

        Returns:
            The group ids `(N,)`, and a mask `(N,)` that is true for validation photos.

        Raises:
            CongenerError: A validation or test photo is in the group of a training photo.
        """
        group_ids = self.compute_group_ids(records, digests)
        is_validation = np.array(subsets) == "validation"
        is_training = np.array(subsets) == "training"
        if not is_validation.any():
            rows = np.flatnonzero(is_training).tolist()
            candidates = [records[row] for row in rows]
            is_validation[rows] = self.select_validation_rows(
                species=[str(record.lineage.species) for record in candidates],
                group_ids=self.compute_group_ids(candidates, [digests[row] for row in rows]),
                seed=seed,
            )
        self._check_leaks(records, digests, is_training & ~is_validation)
        return group_ids, is_validation

    def _check_leaks(
        self, records: Sequence[Record], digests: Sequence[str], is_training: NDArray[np.bool_]
    ) -> None:
        observations, *group_by_columns = self.get_group_columns(records)
        columns = {"file content": digests, "observation": observations}
        for column in group_by_columns:
            columns[f"{self.group_by} (data.split.group_by)"] = column
        if self.hold_out == "species":
            columns["species (data.split.hold_out)"] = [item.lineage.species for item in records]
        training_rows = np.flatnonzero(is_training).tolist()
        for name, column in columns.items():
            training_row_by_value = {column[row]: row for row in training_rows}
            for row in np.flatnonzero(~is_training).tolist():
                if column[row] is not None and column[row] in training_row_by_value:
                    training_record = records[training_row_by_value[column[row]]]
                    raise CongenerError(
                        f"the held-out photo {records[row].name} and the training photo "
                        f"{training_record.name} have the same {name}: "
                        "put them in one subset, or remove one"
                    )

    def get_group_columns(self, records: Sequence[Record]) -> list[Sequence[Hashable]]:
        """Read the columns whose values must stay on one side of the split.

        Args:
            records: N records.

        Returns:
            The observation keys, and the `group_by` column if it is set: N values each.

        Raises:
            CongenerError: No record has a value in the `group_by` column.
        """
        columns: list[Sequence[Hashable]] = [[record.observation_key for record in records]]
        if self.group_by:
            columns.append(_read_column(records, self.group_by, "group_by"))
        return columns

    def compute_group_ids(self, records: Sequence[Record], digests: Sequence[str]) -> RowIndices:
        """Group the records that would leak information if the split separated them.

        Args:
            records: N records.
            digests: The digest of each record's photo.

        Returns:
            Group ids `(N,)`.
        """
        return _find_connected_components([digests, *self.get_group_columns(records)])

    def select_validation_rows(
        self,
        species: Sequence[str],
        group_ids: RowIndices,
        seed: int,
        is_preferred: NDArray[np.bool_] | None = None,
    ) -> NDArray[np.bool_]:
        """Select whole groups, stratified by species, until the target size is reached.

        Args:
            species: The species of each of N photos.
            group_ids: The result `(N,)` of `compute_group_ids`.
            seed: Determines the order in which groups are considered.
            is_preferred: A mask `(N,)` of the photos to consider first within their species.

        Returns:
            A mask `(N,)` that is true for validation photos, and never for all photos.
        """
        holds_out_species = self.hold_out == "species"
        if holds_out_species:
            group_ids = _find_connected_components([list(group_ids), species])
        rows_by_group = defaultdict(list)
        for row, group_id in enumerate(group_ids):
            rows_by_group[group_id].append(row)

        target_count = self._compute_target_count(len(species))
        training_counts = Counter(species)
        is_validation = np.zeros(len(species), bool)
        validation_count = 0
        groups = list(rows_by_group.values())
        groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
        if is_preferred is not None:
            groups.sort(key=lambda rows: not is_preferred[rows].all())
        for rows in _stratify_groups(groups, species):
            group_counts = Counter(species[row] for row in rows)
            # A validation photo needs a reference of its species: a training photo or, where whole
            # species are held out, another photo of its group.
            unmatched_count = sum(
                count for name, count in group_counts.items() if count == training_counts[name]
            )
            has_references = unmatched_count <= len(rows) / 2 or (
                holds_out_species and len(rows) > len(group_counts)
            )
            approaches_target = validation_count + len(rows) / 2 <= target_count
            is_first_group = target_count > 0 and validation_count == 0
            leaves_training_photos = validation_count + len(rows) < len(species)
            if has_references and (approaches_target or is_first_group) and leaves_training_photos:
                training_counts.subtract(group_counts)
                is_validation[rows] = True
                validation_count += len(rows)
        return is_validation

    def _compute_target_count(self, photo_count: int) -> float:
        if not self.share:
            return 0
        preferred_count = min(self.least, photo_count / 3)
        required_count = min(self.least, _SAFE_CALIBRATION_PHOTOS, 2 * photo_count / 3)
        if required_count < _MIN_CALIBRATION_PHOTOS:
            required_count = 0
        return min(max(self.share * photo_count, preferred_count, required_count), self.most)


def save_split(
    path: Path, records: Sequence[Record], group_ids: RowIndices, is_validation: Iterable[bool]
) -> None:
    """Write a split as a CSV table that every command accepts as a source.

    Args:
        path: The file to write. Its directory is created.
        records: N records.
        group_ids: The group `(N,)` of each record.
        is_validation: Whether each record is in the validation set.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8", errors="replace") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "box", "species", "group", "split"])
        for record, group_id, in_validation in zip(records, group_ids, is_validation, strict=True):
            image_path = Path(record.name).absolute()
            subset = "validation" if in_validation else "training"
            writer.writerow([image_path, record.box, record.lineage.species, group_id, subset])


def _stratify_groups(groups: list[list[int]], species: Sequence[str]) -> list[list[int]]:
    """Order groups of rows so that any prefix holds a similar fraction of every species."""
    total_counts = Counter(species)
    cumulative_counts = Counter[str]()
    quantiles = {}  # by group index, whose order breaks ties
    for index, rows in enumerate(groups):
        names = [species[row] for row in rows]
        cumulative_counts.update(names)
        quantiles[index] = np.mean([cumulative_counts[name] / total_counts[name] for name in names])
    return [groups[index] for index in sorted(quantiles, key=lambda index: quantiles[index])]


def _find_connected_components(columns: Sequence[Sequence[Hashable]]) -> RowIndices:
    """Return a component id for each row. An equal value in a column, except None, links rows."""
    rows = range(len(columns[0]))
    components = DisjointSet(rows)
    for column in columns:
        first_row_by_value: dict[Hashable, int] = {}
        for row, value in enumerate(column):
            if value is not None:
                components.merge(first_row_by_value.setdefault(value, row), row)
    _, component_ids = np.unique([components[row] for row in rows], return_inverse=True)
    return component_ids


def _read_column(records: Sequence[Record], name: str, parameter: str) -> list[Hashable]:
    rows = [
        {
            "observation": record.observation,
            "photographer": record.photographer,
            **record.lineage._asdict(),
            **dict(record.columns),
        }
        for record in records
    ]
    available_names = sorted({column for row in rows for column, value in row.items() if value})
    if name not in available_names:
        key = normalize_header(name)
        matches = [header for header in available_names if normalize_header(header) == key]
        if len(matches) != 1:
            raise CongenerError(
                f"data.split.{parameter}: there is no column {name!r}; "
                f"give {', '.join(available_names)}"
            )
        name = matches[0]
    if name == "observation":
        return [record.observation_key for record in records]
    return [parse_identifier(row.get(name)) for row in rows]
