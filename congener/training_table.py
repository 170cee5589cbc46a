"""Split a collection's specimens, and write those to train on as a source for `lightning fit`."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from congener.collection import Collection
from datamodules.errors import CongenerError
from datamodules.paths import write_atomically
from datamodules.records import RANKS, Lineage, Record
from datamodules.splits import Split
from retrieval.classification.abstention import MIN_VALIDATION_QUERIES
from retrieval.config.recipe import Recipe
from retrieval.models.head import find_training_photos
from retrieval.storage.originals import find_original
from retrieval.storage.specimens import Specimen

_SPLIT = Split(least=50)  # as in configs/default.yaml


@dataclass(frozen=True)
class TrainingSplit:
    """The specimens that have a species, as `training` and `validation` sets."""

    training: list[Specimen]
    validation: list[Specimen]

    @property
    def signature(self) -> object:
        """A cache key part that changes with the training photos and their labels."""
        return [(specimen.digest, specimen.frame, specimen.lineage) for specimen in self.training]


def split_specimens(specimens: Sequence[Specimen], recipe: Recipe) -> TrainingSplit:
    """Hold out whole observations, preferring photos that the current model was not trained on.

    Args:
        specimens: All specimens of a collection.
        recipe: Its current recipe.

    Returns:
        The split.

    Raises:
        CongenerError: There are too few species to train, or too few photos to validate.
    """
    labeled = [specimen for specimen in specimens if specimen.lineage.species]
    species = [str(specimen.lineage.species) for specimen in labeled]
    if len(set(species)) < 2:
        raise CongenerError(
            f"training requires 2 species or more, got {len(set(species))}: add named photos"
        )
    digests = [specimen.digest for specimen in labeled]
    records = [Record(b"", item.image, observation=item.observation) for item in labeled]
    is_unseen = ~find_training_photos(recipe, digests)
    is_validation = _SPLIT.select_validation_rows(
        species, _SPLIT.compute_group_ids(records, digests), seed=0, is_preferred=is_unseen
    )
    validation_count = int((is_validation & is_unseen).sum())
    if validation_count < MIN_VALIDATION_QUERIES:
        raise CongenerError(
            f"training requires {MIN_VALIDATION_QUERIES} held-out photos to set thresholds, and "
            f"{len(labeled):,} named photos give {validation_count}: add photos of other "
            "individuals, to reach 30 or more; the collection works without training"
        )
    return TrainingSplit(
        training=list(compress(labeled, ~is_validation)),
        validation=list(compress(labeled, is_validation)),
    )


def write_training_table(
    collection: Collection, specimens: Sequence[Specimen], directory: Path
) -> Path:
    """Write a table of specimens. Taxa are numbered, so that no name is parsed again.

    Args:
        collection: Supplies the thumbnail of a specimen whose original is missing or changed.
        specimens: Specimens that have a species.
        directory: Receives the table and those thumbnails.

    Returns:
        The path of the table, to be read with plain names.
    """
    taxon_ids: dict[Lineage, int] = {}
    table_path = directory / "training.csv"
    with table_path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "box", *RANKS])
        for specimen in specimens:
            labels = []
            for rank, taxon in zip(RANKS, specimen.lineage, strict=True):
                taxon_id = taxon_ids.setdefault(specimen.lineage.truncate_at(rank), len(taxon_ids))
                labels.append(f"{rank}{taxon_id}" if taxon else "")
            if original_path := find_original(specimen):
                writer.writerow([original_path, specimen.box, *labels])
            else:
                writer.writerow([_save_thumbnail(collection, specimen, directory), None, *labels])
    return table_path


def _save_thumbnail(collection: Collection, specimen: Specimen, directory: Path) -> Path:
    path = directory / f"{specimen.id}.jpg"
    if not path.exists():  # a new modification time would invalidate the fit's input cache
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(collection.photo(specimen))
    return path
