"""Split a dataset into references and queries by each paper's protocol."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from congener.reproduce.profiles import Profile, parse_class_numbers
from congener.shipped_configs import CONFIG_DIRECTORY
from datamodules.boxes import parse_box
from datamodules.errors import CongenerError
from datamodules.images.photo import Photo
from datamodules.records import Box, Record
from datamodules.sources.reader import read_source
from retrieval.config.loading import read_config

_REFERENCES_PER_SPECIES = 6
_MIN_SPECIES_COUNT = 3
_IMBALANCED_SPECIES_COUNT = 18  # as in Fig. 11
_HEAD_PARTS = ("beak", "crown", "forehead", "left eye", "right eye", "nape", "throat")


@dataclass(frozen=True)
class DatasetSplit:
    """A dataset's references and queries.

    Attributes:
        references: The labeled photos to match against.
        queries: The photos to evaluate on.
        description: How the split was made, for the report.
        unused: Photos that share no file or observation with the references and queries.
    """

    references: list[Record]
    queries: list[Record]
    description: str
    unused: Sequence[Record] = ()

    @property
    def records(self) -> list[Record]:
        """The references, followed by the queries."""
        return [*self.references, *self.queries]


def split_for_identification(
    directory: Path, profile: Profile, packages: Sequence[Path] = ()
) -> DatasetSplit:
    """Split by the dataset's own tables or test directory, or else at random (§4.1).

    Args:
        directory: The dataset's root.
        profile: Gives the seed and the maximum query count per species.
        packages: If given, only these subdirectories of `directory` are read.

    Returns:
        The split, sorted by species.

    Raises:
        CongenerError: If the dataset is too small or has an unreadable entry.
    """
    references_path = directory / "references.csv"
    queries_path = directory / "queries.csv"
    if references_path.is_file() and queries_path.is_file():
        train_records = _read_labeled_records(references_path)
        test_records = _read_labeled_records(queries_path)
        description = "its own tables of references and queries"
    else:
        scans = [
            record
            for package in packages or [directory]
            for record in _read_labeled_records(package)
            if record.columns.get("content") in (None, "LeafScan")
        ]
        scans = _shuffle_records(scans, profile.seed)
        test_records = [record for record in scans if _is_in_test_directory(record, directory)]
        train_records = [record for record in scans if not _is_in_test_directory(record, directory)]
        description = "its own test folder" if test_records else "a seeded draw"

    references = _take_per_species(train_records, _REFERENCES_PER_SPECIES)
    species = {record.lineage.species for record in references}
    candidates = _exclude_overlap(test_records or train_records, references)
    candidates = _shuffle_records(candidates, profile.seed)
    candidates = [record for record in candidates if record.lineage.species in species]
    queries = _take_per_species(candidates, profile.queries)
    if len(species) < _MIN_SPECIES_COUNT or not queries:
        raise CongenerError(
            f"{directory} needs three species, and over {_REFERENCES_PER_SPECIES} photos of one"
        )
    unused = _exclude_overlap([*train_records, *test_records], [*references, *queries])
    return DatasetSplit(references, queries, description, unused)


def split_imbalanced(split: DatasetSplit, profile: Profile) -> DatasetSplit:
    """Give the largest species geometrically increasing reference counts.

    Args:
        split: The result of `split_for_identification`. Its unused photos become references too.
        profile: Gives the maximum reference count.

    Returns:
        The split of those species, from the fewest references to the most.
    """
    queried_species = {record.lineage.species for record in split.queries}
    records_by_species = _group_by_species([*split.references, *split.unused])
    species = [name for name in records_by_species if name in queried_species]
    species.sort(key=lambda name: (len(records_by_species[name]), name))
    species = species[-_IMBALANCED_SPECIES_COUNT:]
    max_count = min(len(records_by_species[species[-1]]), profile.most_photos)
    min_count = min(_REFERENCES_PER_SPECIES, max(max_count // 8, 2))
    counts = np.geomspace(min_count, max_count, len(species)).round().astype(int)
    references = []
    for name, count in zip(species, counts, strict=True):
        references += records_by_species[name][:count]
    queries = [record for record in split.queries if record.lineage.species in species]
    return DatasetSplit(references, queries, split.description)


def split_for_search(directory: Path, profile: Profile) -> DatasetSplit:
    """Split CUB by its own split and boxes (§4.4), and any other dataset leave-one-out (§4.3).

    Args:
        directory: The dataset's root.
        profile: Gives the seed, the CUB classes and the maximum query count.

    Returns:
        The split. Its queries are shuffled, and each has a region.

    Raises:
        CongenerError: If no query has a region, or an entry is unreadable.
    """
    regions_path = directory / "regions.csv"
    records = []
    if (directory / "parts").is_dir() or not regions_path.is_file():
        records = _read_labeled_records(directory)
    if any(record.columns.get("parts") for record in records):
        split = _split_cub(records, profile.classes)
    elif records:
        records = [replace(record, regions=(_compute_center_region(record),)) for record in records]
        description = (
            "leave-one-out; a region is the square in the middle, a third of the shorter side"
        )
        split = DatasetSplit(records, records, description)
    else:
        records = _read_labeled_records(regions_path)
        split = DatasetSplit(records, records, "leave-one-out, with the regions of its regions.csv")
    queries = [record for record in _shuffle_records(split.queries, profile.seed) if record.regions]
    if not (queries and split.references):
        raise CongenerError(f"{directory} has no photos with regions in these classes")
    return replace(split, queries=queries[: profile.searches])


def _split_cub(records: Sequence[Record], classes: str | None) -> DatasetSplit:
    class_numbers = parse_class_numbers(classes) if classes else None
    subsets: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if class_numbers is None or int(record.columns["class"].partition(".")[0]) in class_numbers:
            box = parse_box(record.columns["bounding_box"])
            regions = _compute_head_regions(record.columns.get("parts", ""), box)
            subsets[record.columns["split"]].append(replace(record, box=box, regions=regions))
    description = (
        f"classes {classes or 'all'}, by its own split, cut to their boxes; a region is a square "
        "on the middle of the visible head parts, a tenth of the box's diagonal wide"
    )
    return DatasetSplit(subsets["train"], subsets["test"], description)


def _compute_head_regions(parts: str, box: Box) -> tuple[Box, ...]:
    """Return one square on the head keypoints in `parts` (`name:x,y;...`), or none if hidden."""
    keypoints = []
    for part in parts.split(";"):
        name, _, coordinates = part.partition(":")
        if name in _HEAD_PARTS:
            keypoints.append(np.array(coordinates.split(","), float))
    if not keypoints:
        return ()
    size = max(round(math.hypot(box.width, box.height) / 10), 1)
    last_pixel = (box.x + box.width - 1, box.y + box.height - 1)
    center = np.clip(np.mean(keypoints, 0), (box.x, box.y), last_pixel)
    x, y = center - size / 2
    return (Box(max(round(x), 0), max(round(y), 0), size, size),)


def _compute_center_region(record: Record) -> Box:
    frame = Photo(record.image).frame
    size = max(min(frame.width, frame.height) // 3, 1)
    return Box((frame.width - size) // 2, (frame.height - size) // 2, size, size)


def _read_labeled_records(source: Path) -> list[Record]:
    """Read the records that have a species, filling missing families from `families.yaml`."""
    genera_by_family = read_config(CONFIG_DIRECTORY / "reproduce" / "families.yaml")
    family_by_genus = {
        genus: family for family, genera in genera_by_family.items() for genus in genera
    }
    result = read_source(source)
    if result.failures:
        failure = result.failures[0]
        raise CongenerError(f"{failure.image}: {failure.cause}; a reproduction needs the whole set")
    records = []
    for record in result.records:
        if record.lineage.species:
            family = record.lineage.family or family_by_genus.get(record.lineage.genus)
            records.append(replace(record, lineage=record.lineage._replace(family=family)))
    return records


def _is_in_test_directory(record: Record, root: Path) -> bool:
    directory_names = Path(record.name).parts[len(root.parts) : -1]
    return any("test" in name.lower() for name in directory_names)


def _exclude_overlap(records: Iterable[Record], excluded: Sequence[Record]) -> list[Record]:
    """Return the `records` that share no file and no observation with `excluded`."""
    keys = {key for record in excluded for key in (record.name, record.observation) if key}
    return [record for record in records if keys.isdisjoint((record.name, record.observation))]


def _shuffle_records(records: Sequence[Record], seed: int) -> list[Record]:
    return [records[index] for index in np.random.default_rng(seed).permutation(len(records))]


def _group_by_species(records: Iterable[Record]) -> dict[str, list[Record]]:
    records_by_species = defaultdict(list)
    for record in records:
        records_by_species[str(record.lineage.species)].append(record)
    return records_by_species


def _take_per_species(records: Iterable[Record], count: int) -> list[Record]:
    """Return the first `count` records of each species, sorted by species."""
    records_by_species = _group_by_species(records)
    selected = []
    for species in sorted(records_by_species):
        selected += records_by_species[species][:count]
    return selected
