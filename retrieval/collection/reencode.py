"""Recompute the embeddings of a whole collection with another recipe."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial

from datamodules.errors import CongenerError, PhotoError
from datamodules.records import Box, Record
from retrieval.arrays import ArrayDict, Embeddings
from retrieval.collection.context import CollectionContext
from retrieval.collection.ingest import embed_batch
from retrieval.collection.upsert import EmbeddedSpecimen
from retrieval.config.recipe import ModelSpec, Recipe
from retrieval.embedding.embedder import Embedder
from retrieval.runtime.executor import map_records
from retrieval.runtime.progress import track_progress
from retrieval.storage.originals import find_original
from retrieval.storage.specimens import Specimen

logger = logging.getLogger("congener")

_THUMBNAIL_CHUNK_SIZE = 1024  # bounds the number of thumbnails in memory


def reencode_collection(context: CollectionContext, recipe: Recipe) -> int:
    """Replace every specimen's embeddings atomically, and delete the calibration photos.

    A specimen whose original is missing or changed is embedded from its thumbnail.

    Args:
        context: The collection.
        recipe: The recipe of the new model.

    Returns:
        The number of specimens.

    Raises:
        CongenerError: A photo cannot be read, or specimens were added or removed concurrently.
    """
    # A write transaction, so that an unwritable file fails before any photo is embedded.
    with context.begin_write() as database:
        specimens = database.list_specimens()
    embedder = Embedder(recipe, context.device)
    updates = []
    thumbnail_count = 0
    results = _embed_specimens(context, embedder, specimens)
    for (record, result), specimen in zip(
        track_progress(results, len(specimens), "encoding"), specimens, strict=True
    ):
        if isinstance(result, PhotoError):
            raise CongenerError(f"{specimen.image}: {result}; the collection is unchanged")
        specimen_box = result.specimen.found.map_between(result.specimen.frame, specimen.frame)
        updates.append((specimen, specimen_box, result.embeddings))
        if isinstance(record.image, bytes):
            thumbnail_count += 1

    _store_model(context, embedder.model, updates)
    if thumbnail_count:
        logger.warning(
            f"{thumbnail_count:,} originals are gone or changed, so their stored copies were used"
        )
    context.set_embedder(embedder)
    return len(updates)


def adopt_model(context: CollectionContext, source: CollectionContext) -> None:
    """Take the model and the embeddings of a re-encoded copy, atomically.

    Args:
        context: The collection.
        source: A copy of it, with the same specimens.

    Raises:
        CongenerError: `source` is not a copy, or has other specimens.
    """
    with context.begin_read() as database:
        identity = database.get_setting("identity")
    with source.begin_read() as database:
        if database.get_setting("identity") != identity:
            raise CongenerError(f"{source.path} is not a copy of {context.path}: use `backup`")
        model = database.get_model()
        specimens = database.list_specimens()
        embeddings = database.get_embeddings([specimen.id for specimen in specimens])
    updates = [
        (specimen, specimen.found, embeddings.get_row(row))
        for row, specimen in enumerate(specimens)
    ]
    _store_model(context, model, updates)


def _store_model(
    context: CollectionContext, model: ModelSpec, updates: Sequence[tuple[Specimen, Box, ArrayDict]]
) -> None:
    """Store `model` with each specimen's new box and embeddings, and delete the calibration."""
    with context.begin_write() as database:
        current_photos = [(item.id, item.digest, item.frame) for item in database.list_specimens()]
        if current_photos != [(item.id, item.digest, item.frame) for item, _, _ in updates]:
            raise CongenerError(f"{context.path} changed in the meantime: run this again")
        for specimen, specimen_box, embeddings in updates:
            database.update_embeddings(specimen.id, specimen_box, embeddings)
        database.set_model(model)
        calibration_lineages, _ = database.get_calibration_embeddings()
        if calibration_lineages:
            database.set_calibration_embeddings([], Embeddings())
            logger.warning("run `congener calibrate` again: its embeddings were the old model's")


def _embed_specimens(
    context: CollectionContext, embedder: Embedder, specimens: Sequence[Specimen]
) -> Iterator[tuple[Record, EmbeddedSpecimen | PhotoError]]:
    for start in range(0, len(specimens), _THUMBNAIL_CHUNK_SIZE):
        chunk = specimens[start : start + _THUMBNAIL_CHUNK_SIZE]
        records = [_build_record(context, specimen) for specimen in chunk]
        yield from map_records(records, partial(embed_batch, embedder), embedder.device)


def _build_record(context: CollectionContext, specimen: Specimen) -> Record:
    """Return a record of the specimen's original file, or else of its thumbnail."""
    if original_path := find_original(specimen):
        return Record(original_path, specimen.image, box=specimen.frame)
    with context.begin_read() as database:
        return Record(database.get_thumbnail(specimen.id), specimen.image)
