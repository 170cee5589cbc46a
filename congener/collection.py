"""The Python API. Each command is a thin layer over one method of `Collection`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from congener.outputs.export import Exported, export_collection
from congener.results import Evaluation, Info, Results
from congener.resumable_identification import identify_resumably
from datamodules.errors import CongenerError, Failure, PhotoError
from datamodules.paths import expand_path
from datamodules.records import Box, Lineage, Record
from datamodules.sources.name_lists import read_checklist, read_synonyms
from datamodules.sources.reader import Sources, read_sources
from datamodules.sources.table_records import Reading, Source
from datamodules.taxonomy.homonyms import count_genera
from datamodules.taxonomy.names import NameMode, read_labels
from retrieval.arrays import Embeddings
from retrieval.classification.classifier import Classifier
from retrieval.classification.cross_validation import concatenate_embeddings
from retrieval.classification.decision import DEFAULT_TARGET_PRECISION
from retrieval.collection import browsing, editing, ingest
from retrieval.collection.calibration_set import store_calibration_set
from retrieval.collection.context import CollectionContext
from retrieval.collection.homonym_warnings import warn_about_new_homonyms
from retrieval.collection.merge import merge_collections
from retrieval.collection.reencode import adopt_model, reencode_collection
from retrieval.collection.taxonomy_import import (
    TAXONOMY_IMPORT_DESCRIPTION,
    TaxonomyImport,
    import_taxonomy,
)
from retrieval.collection.taxonomy_table import read_taxonomy_table
from retrieval.collection.undo import undo_latest_change
from retrieval.collection.upsert import Added, EmbeddedSpecimen
from retrieval.config.presets import PRESETS, choose_recipe
from retrieval.config.recipe import Recipe
from retrieval.config.search import parse_search_config
from retrieval.evaluation.audit import Finding, audit_collection
from retrieval.evaluation.predictions import predict_queries, predict_references
from retrieval.evaluation.search_metrics import QueryRanking, SearchEvaluator
from retrieval.identification.pipeline import identify_records
from retrieval.identification.results import Identification
from retrieval.runtime.executor import RecordMapper, map_records
from retrieval.search.queries import Regions
from retrieval.search.query_encoder import QueryPhotos
from retrieval.search.searcher import Hits, Searcher
from retrieval.search.suggestions import RegionSuggestions
from retrieval.storage.backups import back_up_collection, restore_collection
from retrieval.storage.database import CollectionDatabase
from retrieval.storage.label_history import LabelChange
from retrieval.storage.model_files import has_local_files
from retrieval.storage.sharing import share_collection
from retrieval.storage.specimens import Specimen
from retrieval.storage.transactions import NoCollectionError

logger = logging.getLogger("congener")

# A taxon's name, a photo's path, a specimen or its id; or several.
SpecimenSelector: TypeAlias = "str | Path | int | Specimen | Iterable[str | Path | int | Specimen]"

_DEFAULT_READ_OPTIONS = Reading()


class Collection:
    """Reference photos and their embeddings in one file, which the first `add` creates.

    Threads may share an instance. A `photos` argument is a path (photo, directory or table), a PIL
    image, an array, a file's bytes or a `Record`, or a list of those.

    Args:
        path: The collection's file.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        executor: Processes the photos of `add`, `identify` and `evaluate`, for example in several
            processes. The default uses this process.
    """

    def __init__(
        self, path: str | Path, device: str = "auto", *, executor: RecordMapper | None = None
    ) -> None:
        self._context = CollectionContext(path, device, executor=executor or map_records)
        self._searcher = Searcher(self._context)

    def __repr__(self) -> str:
        return f"Collection({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The absolute path of the collection's file."""
        return self._context.path

    @property
    def device(self) -> str:
        """The `device` argument."""
        return self._context.device

    @property
    def identity(self) -> str:
        """A token that stays the same for the life of the collection."""
        with self._context.begin_read() as database:
            return database.get_setting("identity")

    @property
    def revision(self) -> str:
        """A token that is new after every change to the collection."""
        with self._context.begin_read() as database:
            return database.get_setting("revision")

    # Adding photos

    def create(self, *, preset: str = "default", **model: str | Path | None) -> None:
        """Create the file without photos.

        Args:
            preset: As for `add`.
            **model: `model`, `weights` and `config`, as for `add`.
        """
        ingest.create_collection(self._context, _build_recipe(preset, stored_recipe=None, **model))

    def add(
        self,
        photos: Sources,
        species: str | Lineage | Sequence[str] | None = None,
        *,
        relabel: bool = False,
        reading: Reading = _DEFAULT_READ_OPTIONS,
        preset: str | None = None,
        model: str | Path | None = None,
        weights: str | Path | None = None,
        config: str | Path | None = None,
    ) -> Added:
        """Add references, which the next query uses. Stored photos are not embedded again.

        Args:
            photos: The photos, with their labels.
            species: One name for all photos, or one for each, in place of the source's labels.
            relabel: Whether the source's names and details replace conflicting stored ones.
            reading: How to read `photos`.
            preset: A new collection's recipe: `default` or `accurate`.
            model: A new collection's trained model, timm id or model directory.
            weights: A safetensors file for the timm id in `model`.
            config: A new collection's recipe, as a YAML file.

        Returns:
            The ids of the new, relabeled and unchanged specimens, and the failures.
        """
        recipe = None
        if preset or model or weights or config:
            recipe = self._choose_recipe_for_add(preset, model, weights, config)
        source = read_sources(photos, reading, has_labels=species is None)
        logger.info(f"read {source.description}")
        _log_notes(source)
        records = source.records
        if species is not None:
            records = _label_records(records, species, reading.names)
        if reading.names == "auto" and not isinstance(species, Lineage):
            with suppress(NoCollectionError), self._context.begin_read() as database:
                records = editing.resolve_ranks(database, records)
        with warn_about_new_homonyms(self._context):
            added = ingest.add_records(self._context, records, recipe, relabel=relabel)
        added.failures = [*source.failures, *added.failures]
        _log_failures(added.failures)
        return added

    def merge(self, other: Collection | str | Path, *, relabel: bool = False) -> Added:
        """Add another collection's specimens with their stored embeddings.

        Args:
            other: A collection with the same model, or its path. It is only read.
            relabel: As for `add`.

        Returns:
            As for `add`.
        """
        other_context = (
            other._context if isinstance(other, Collection) else CollectionContext(other)
        )
        with warn_about_new_homonyms(self._context):
            added = merge_collections(self._context, other_context, relabel=relabel)
        _log_failures(added.failures)
        return added

    def reencode(
        self,
        *,
        preset: str = "default",
        model: str | Path | None = None,
        weights: str | Path | None = None,
        config: str | Path | None = None,
    ) -> int:
        """Switch to another model. Embed the originals where they exist, or else the thumbnails.

        Args:
            preset: As for `add`.
            model: As for `add`.
            weights: As for `add`.
            config: As for `add`.

        Returns:
            The number of specimens embedded.
        """
        return reencode_collection(self._context, _build_recipe(preset, model, weights, config))

    def adopt_model(self, copy: Collection) -> None:
        """Switch to the model of a re-encoded `backup`, without embedding the photos again.

        Args:
            copy: The backup. It must have the same specimens.
        """
        adopt_model(self._context, copy._context)

    # Identification

    def identify(
        self,
        photos: Sources,
        top: int = 5,
        *,
        regions: Regions = (),
        target: float = DEFAULT_TARGET_PRECISION,
        only: str | Path | Iterable[str] | None = None,
        reading: Reading = _DEFAULT_READ_OPTIONS,
        resume: bool = False,
    ) -> Results[Identification]:
        """Predict the taxon of each photo.

        Args:
            photos: The queries. Their labels are not read.
            top: The number of candidates for each photo.
            regions: Discriminative parts, which rerank the leading species. The default is each
                record's regions.
            target: The target precision: the fraction of answers that must be correct.
            only: A checklist of the species that may be answered, or its file.
            reading: How to read `photos`. Its `encoding` also applies to the file `only`.
            resume: Whether to log results in the cache until the job ends, and to replay those of
                an interrupted call with the same photos, arguments and `revision`.

        Returns:
            One identification for each readable photo, with an observation's photos adjacent.

        Raises:
            PhotoError: No photo can be read.
        """
        results = Results(
            self.identify_each(
                photos,
                top,
                regions=regions,
                target=target,
                only=only,
                reading=reading,
                resume=resume,
            )
        )
        if not results:
            raise PhotoError(": ".join(results.failures[0]))
        return results

    def identify_each(
        self,
        photos: Sources,
        top: int = 5,
        *,
        regions: Regions = (),
        target: float = DEFAULT_TARGET_PRECISION,
        only: str | Path | Iterable[str] | None = None,
        reading: Reading = _DEFAULT_READ_OPTIONS,
        resume: bool = False,
    ) -> Iterator[Identification | Failure]:
        """Run `identify` lazily.

        Args:
            photos: As for `identify`.
            top: As for `identify`.
            regions: As for `identify`.
            target: As for `identify`.
            only: As for `identify`.
            reading: As for `identify`.
            resume: As for `identify`. The job ends when the iterator is exhausted.

        Returns:
            An iterator over the results and failures, as they become available.
        """
        source = read_sources(photos, reading, has_labels=False)
        _log_notes(source)
        if isinstance(only, str | Path):
            only = read_checklist(Path(only), encoding=reading.encoding)
        checklist = None if only is None else list(only)
        identify = partial(
            identify_records,
            self._context,
            top=top,
            target=target,
            only=checklist,
            searcher=self._searcher,
            regions=regions,
        )
        if not resume:
            return chain(source.failures, identify(source.records))
        checklist_key = None if checklist is None else sorted(checklist)
        settings = (self.revision, top, regions, target, checklist_key)
        return chain(source.failures, identify_resumably(identify, source.records, settings))

    def calibrate(
        self, photos: Sources | None, *, reading: Reading = _DEFAULT_READ_OPTIONS
    ) -> Results[Lineage]:
        """Choose the photos on which probabilities and thresholds are fitted.

        Args:
            photos: Labeled field photos, or None to use the references again.
            reading: How to read `photos`.

        Returns:
            The lineage of each photo that is used.

        Raises:
            CongenerError: Too few of the photos are of the collection's species.
        """
        if photos is None:
            with self._context.begin_write() as database:
                database.set_calibration_embeddings([], Embeddings())
            return Results([])
        source = read_sources(photos, reading)
        _log_notes(source)
        _log_failures(source.failures)  # first, since they may explain an error below
        lineages = Results(store_calibration_set(self._context, source.records))
        lineages.failures = [*source.failures, *lineages.failures]
        return lineages

    def prepare_classifier(self) -> Classifier:
        """Fit or load the classifier now, so that the next query does not wait, and return it."""
        return self._context.get_classifier()

    def warm_up(self) -> None:
        """Load the encoders and the classifier now, so that the first query does not wait."""
        embedder = self._context.get_embedder()
        for encoder in embedder.recipe.get_encoders().values():
            embedder.run_encoder(encoder, [np.zeros((encoder.size, encoder.size, 3), np.uint8)])
        if any(lineage.name for lineage in self.info().taxa):
            self.prepare_classifier()

    # Search

    def search(
        self,
        photo: QueryPhotos,
        regions: Regions = (),
        *,
        like: QueryPhotos = (),
        unlike: QueryPhotos = (),
        top: int = 10,
        arranged: bool = False,
        config: str | Path | None = None,
    ) -> Hits:
        """Rank the specimens by similarity to one photo.

        Args:
            photo: A photo or a stored specimen, which is excluded from the hits.
            regions: Parts of the photo to match. Each hit has a box for each.
            like: Relevance feedback: photos or specimens that are relevant.
            unlike: Relevance feedback: photos or specimens that are not.
            top: The number of hits.
            arranged: Whether the regions must keep their relative positions.
            config: A YAML file with another search method than the collection's.

        Returns:
            The hits, best first.
        """
        index = self._searcher.get_index(config)
        query_encoder = self._searcher.query_encoder
        request = query_encoder.build_request(regions, arranged, like, unlike)
        return self._searcher.search(index, query_encoder.encode_single(photo, request), top)

    def search_each(
        self,
        photos: Sources,
        regions: Regions = (),
        *,
        like: QueryPhotos = (),
        unlike: QueryPhotos = (),
        top: int = 10,
        arranged: bool = False,
        config: str | Path | None = None,
        reading: Reading = _DEFAULT_READ_OPTIONS,
    ) -> Iterator[Hits | Failure]:
        """Run `search` lazily for each of several photos.

        Args:
            photos: The queries.
            regions: As for `search`. The default is each record's regions.
            like: As for `search`.
            unlike: As for `search`.
            top: As for `search`.
            arranged: As for `search`.
            config: As for `search`.
            reading: How to read `photos`.

        Returns:
            An iterator over each photo's hits or failure.
        """
        index = self._searcher.get_index(config)
        source = read_sources(photos, reading, has_labels=False)
        _log_notes(source)
        request = self._searcher.query_encoder.build_request(regions, arranged, like, unlike)
        results = self._searcher.search_each(index, source.records, request, top)
        return chain(source.failures, results)

    def build_search_index(self, *, config: str | Path | None = None) -> None:
        """Index every photo for search by regions now, so that no later query waits for it.

        Args:
            config: As for `search`.
        """
        self._searcher.get_index(config).precompute_features()

    def advise(self, hits: Hits) -> RegionSuggestions:
        """Suggest regions to add to a search.

        Args:
            hits: The result of `search`.

        Returns:
            The regions, and how much one of them would change `hits`.
        """
        return self._searcher.suggest_regions(hits)

    # Evaluation

    def evaluate(
        self,
        photos: Sources | None = None,
        *,
        target: float = DEFAULT_TARGET_PRECISION,
        reading: Reading = _DEFAULT_READ_OPTIONS,
    ) -> Evaluation:
        """Measure identification accuracy.

        Args:
            photos: Labeled queries, or None to cross-validate the references.
            target: As for `identify`.
            reading: How to read `photos`.

        Returns:
            The metrics and each photo's prediction.
        """
        if photos is None:
            predictions = Results(predict_references(self._context, target))
        else:
            source = read_sources(photos, reading)
            _log_notes(source)
            results = predict_queries(
                self._context, source.records, target, searcher=self._searcher
            )
            predictions = Results([*source.failures, *results])
        # Imported here because it imports torch.
        from retrieval.evaluation.identification_metrics import compute_identification_metrics

        return Evaluation(compute_identification_metrics(predictions), predictions, target)

    def evaluate_search(
        self,
        photos: Sources | None = None,
        *,
        config: str | Path | None = None,
        reading: Reading = _DEFAULT_READ_OPTIONS,
    ) -> Results[QueryRanking]:
        """Measure where searches rank the specimens of each query's species.

        Args:
            photos: Labeled queries, or None to use the collection's specimens.
            config: As for `search`.
            reading: How to read `photos`.

        Returns:
            The rankings of each query.
        """
        index = self._searcher.get_index(config)
        source = None if photos is None else read_sources(photos, reading)
        if source:
            _log_notes(source)
        evaluator = SearchEvaluator(index, source.records if source else None)
        failures = source.failures if source else []
        return Results(chain(failures, evaluator.evaluate_queries(evaluator.photos)))

    def report(self, evaluation: Evaluation, folder: str | Path) -> Path:
        """Write an evaluation as one self-contained HTML page.

        Args:
            evaluation: The result of `evaluate`.
            folder: The output directory, which is created if necessary.

        Returns:
            The path of `report.html`.
        """
        from congener.outputs.report.page import write_evaluation_report  # imports matplotlib

        return write_evaluation_report(self._context, evaluation, expand_path(folder))

    def check(self) -> list[Finding]:
        """Return likely wrong labels, near-duplicate photos and names, and scarce species."""
        return audit_collection(self._context)

    # Reading the contents

    def info(self) -> Info:
        """Return the collection's counts and model."""
        with self._context.begin_read() as database:
            photo_counts = database.count_by_lineage()
            file_count = database.count_files()
            model = database.get_model()
        unnamed_count = photo_counts.pop(Lineage(), 0)
        return Info(
            photos=sum(photo_counts.values()) + unnamed_count,
            files=file_count,
            unnamed=unnamed_count,
            species=len({lineage.species for lineage in photo_counts} - {None}),
            genera=count_genera(photo_counts),
            families=len({lineage.family for lineage in photo_counts} - {None}),
            taxa=photo_counts,
            model=model,
        )

    def specimens(self, which: SpecimenSelector | None = None) -> list[Specimen]:
        """Select specimens.

        Args:
            which: Taxon names, photo paths, specimens or ids. None selects all.

        Returns:
            The specimens, oldest first.

        Raises:
            CongenerError: An item of `which` matches no specimen.
        """
        with self._context.begin_read() as database:
            if which is None:
                return database.list_specimens()
            return _select_specimens(database, which)

    def list_specimens(self, ids: Iterable[int]) -> list[Specimen]:
        """Look up specimens by id.

        Args:
            ids: Those that are not in the collection are skipped.

        Returns:
            The specimens, oldest first.
        """
        with self._context.begin_read() as database:
            return database.list_specimens(ids)

    def find_specimen(self, digest: str, frame: Box) -> Specimen | None:
        """Look up a specimen by content.

        Args:
            digest: The SHA-256 of its photo, as in `Specimen.digest`.
            frame: Its box, or else the whole photo.

        Returns:
            The specimen, or None if it is not in the collection.
        """
        with self._context.begin_read() as database:
            return database.find_specimen(digest, frame)

    def list_taxa(self) -> list[browsing.TaxonSummary]:
        """Return a summary of each distinct lineage. An empty one stands for the unnamed photos."""
        with self._context.begin_read() as database:
            return browsing.list_taxa(database)

    def list_specimen_ids(self, taxon: Lineage | None) -> list[int]:
        """List the ids of a taxon's specimens.

        Args:
            taxon: None selects all specimens, and an empty lineage the unnamed ones.

        Returns:
            The ids, grouped by lineage.
        """
        with self._context.begin_read() as database:
            return browsing.list_specimen_ids(database, taxon)

    def list_specimen_page(self, taxon: Lineage | None, start: int, count: int) -> list[Specimen]:
        """Read one page of a taxon's specimens.

        Args:
            taxon: As for `list_specimen_ids`.
            start: The index of the first specimen.
            count: The maximum number of specimens.

        Returns:
            The specimens, in the order of `list_specimen_ids`.
        """
        with self._context.begin_read() as database:
            return browsing.list_specimen_page(database, taxon, start, count)

    def photo(self, specimen: Specimen | int) -> bytes:
        """Read a specimen's stored thumbnail.

        Args:
            specimen: A specimen or its id.

        Returns:
            A JPEG of its frame, without metadata.
        """
        with self._context.begin_read() as database:
            return database.get_thumbnail(specimen if isinstance(specimen, int) else specimen.id)

    # Embeddings

    def codes(self, photos: Sources | None = None, view: str | None = None) -> NDArray[np.float32]:
        """Return embeddings as one array.

        Args:
            photos: The photos to embed, or None for the stored embeddings of `specimens()`.
            view: An embedding key, such as `whole`. None concatenates the views.

        Returns:
            Embeddings `(N, D)`, or `(0, 0)` for an empty collection.

        Raises:
            PhotoError: A photo cannot be read, so the rows would not match `photos`.
        """
        if photos is None:
            with self._context.begin_read() as database:
                embeddings = database.get_embeddings(database.list_ids(database.count_by_lineage()))
        else:
            source = read_sources(photos, has_labels=False)
            rows = Results(
                chain(source.failures, ingest.compute_embeddings(self._context, source.records))
            )
            if rows.failures:
                raise PhotoError(": ".join(rows.failures[0]))
            embeddings = Embeddings.stack(rows)
        if not embeddings:
            return np.zeros((0, 0), np.float32)
        if view is None:
            return np.asarray(concatenate_embeddings(embeddings), np.float32)
        if view not in embeddings:
            raise CongenerError(f"there is no view {view!r}: give one of {', '.join(embeddings)}")
        return np.asarray(embeddings[view], np.float32)

    def get_embeddings(self, specimen_ids: Sequence[int]) -> Embeddings:
        """Read stored embeddings.

        Args:
            specimen_ids: The ids of N specimens.

        Returns:
            Float16 embeddings `(N, D)` by key, in the order of `specimen_ids`.
        """
        with self._context.begin_read() as database:
            return database.get_embeddings(specimen_ids)

    def embed_records(self, records: Sequence[Record]) -> Iterator[EmbeddedSpecimen | Failure]:
        """Embed photos with the collection's model, without storing them.

        Args:
            records: The photos.

        Returns:
            An iterator over each record's specimen, embeddings and thumbnail, or its failure.
        """
        return ingest.embed_records(self._context, records)

    # Editing

    def remove(self, which: SpecimenSelector) -> list[Specimen]:
        """Remove specimens. Their original files are not touched.

        Args:
            which: As for `specimens`.

        Returns:
            The removed specimens.
        """
        with self._context.begin_write() as database:
            specimens = _select_specimens(database, which)
            database.delete_specimens(specimen.id for specimen in specimens)
        return specimens

    def label(
        self, which: SpecimenSelector, species: str | Lineage, names: NameMode = "auto"
    ) -> None:
        """Set the label of specimens.

        Args:
            which: As for `specimens`.
            species: The new label. An empty `Lineage()` removes the label.
            names: Whether `species` is a Latin name or a plain class.
        """
        with warn_about_new_homonyms(self._context), self._context.begin_write() as database:
            specimen_ids = [specimen.id for specimen in _select_specimens(database, which)]
            if isinstance(species, str):
                species = editing.resolve_lineage(database, species, names)
            editing.label_specimens(database, specimen_ids, species)

    def rename(
        self,
        old: str | Path | Mapping[str, str],
        new: str | None = None,
        names: NameMode = "auto",
        *,
        encoding: str | None = None,
    ) -> editing.RenameResult:
        """Rename taxa. Taxa that end up with the same name are merged.

        Args:
            old: A taxon's name, a mapping of old to new names, or a table of synonyms.
            new: The new name, if `old` is a name.
            names: Whether the new names are Latin names or plain classes.
            encoding: The encoding of a table that is not Unicode, such as `cp1252`.

        Returns:
            The new names by old name, and the merges.
        """
        if not isinstance(old, Mapping):
            old = read_synonyms(Path(old), encoding=encoding) if new is None else {str(old): new}
        with (
            warn_about_new_homonyms(self._context),
            self._context.begin_write(description="rename") as database,
        ):
            return editing.rename_taxa(database, old, names)

    def import_taxonomy(
        self, table: str | Path, *, relabel: bool = False, encoding: str | None = None
    ) -> TaxonomyImport:
        """Fill in families and orders from a table, as one step for `undo`.

        Args:
            table: A table with a `genus` or `species` column, and `family`, `order` or both. Other
                columns, and the rows of other taxa, are ignored.
            relabel: Whether the table's families and orders replace conflicting stored ones.
            encoding: As for `rename`.

        Returns:
            The changed lineages, and the genera that still have no family.

        Raises:
            CongenerError: The table contradicts itself or, without `relabel`, the collection.
                Nothing is changed.
        """
        taxonomy_table = read_taxonomy_table(expand_path(table), encoding)
        _log_failures(taxonomy_table.failures)  # first, since they may explain an error below
        with (
            warn_about_new_homonyms(self._context),
            self._context.begin_write(description=TAXONOMY_IMPORT_DESCRIPTION) as database,
        ):
            return import_taxonomy(database, taxonomy_table, relabel=relabel)

    def undo(self) -> LabelChange:
        """Revert the newest rename, merge, relabeling or taxonomy import, and return it.

        Raises:
            CongenerError: There is nothing to undo.
        """
        with self._context.begin_write() as database:
            return undo_latest_change(database)

    def list_label_changes(self) -> list[LabelChange]:
        """Return the label changes that `undo` can revert, newest first."""
        with self._context.begin_read() as database:
            return database.history.list_changes()

    def begin_transaction(
        self,
        *,
        write: bool = False,
        attach: Mapping[str, Path] | None = None,
        description: str = "relabelling",
    ) -> AbstractContextManager[CollectionDatabase]:
        """Begin a transaction, as `Review` does. It blocks writers, so keep it short.

        Args:
            write: Whether the transaction may change the collection.
            attach: Other SQLite files, by schema name, that commit with it. Requires `write`.
            description: The name of its label changes in `list_label_changes`.

        Returns:
            A context manager that yields the database, and commits if the block succeeds.
        """
        if write:
            return self._context.begin_write(attach=attach, description=description)
        if attach:
            raise ValueError(f"attach={dict(attach)} requires write=True")
        return self._context.begin_read()

    # The file

    def export(self, folder: str | Path, *, copies: bool = False) -> Exported:
        """Write the photos and a table of their labels, which `add` can read.

        Args:
            folder: A new or empty output directory.
            copies: Whether to write only thumbnails, and no columns with coordinates or paths.

        Returns:
            The table's path and the numbers of photos written.
        """
        return export_collection(self._context, expand_path(folder), thumbnails_only=copies)

    def share(self, copy: str | Path) -> Collection:
        """Write a copy without coordinates, localities, people, paths or history.

        Args:
            copy: A new file. It contains any trained weights, and gives the same answers.

        Returns:
            The copy.
        """
        share_collection(self.path, expand_path(copy).absolute())
        return Collection(copy, self._context.device)

    def backup(self, copy: str | Path) -> None:
        """Write a complete, verified copy, even while other processes are writing.

        Args:
            copy: A new file.
        """
        back_up_collection(self.path, expand_path(copy).absolute())

    def restore(self, backup: str | Path) -> Path | None:
        """Replace this collection, which may be damaged or missing, with a backup.

        Args:
            backup: The backup's file. It is only read.

        Returns:
            The new path of the replaced file, or None if there was none.
        """
        return restore_collection(self.path, expand_path(backup).absolute())

    def upgrade(self) -> None:
        """Migrate the file to the current format now, as its first change would."""
        with self._context.begin_write() as database:
            database.set_model(database.get_model())  # model files that were missing may be back
            if not has_local_files(database.get_model()):
                logger.warning(
                    f"the model files of {self.path} are missing or have changed, so it does not "
                    "hold them: put them back and upgrade again, or run `congener reencode`"
                )

    def _choose_recipe_for_add(
        self,
        preset: str | None,
        model: str | Path | None,
        weights: str | Path | None,
        config: str | Path | None,
    ) -> Recipe:
        """Apply the options of `add` to the stored recipe, or to the preset if there is none."""
        stored_recipe = None
        with suppress(NoCollectionError), self._context.begin_read() as database:
            stored_recipe = database.get_model().recipe
        recipe = _build_recipe(preset or "default", model, weights, config, stored_recipe)
        if preset and not (model or config) and recipe.views != PRESETS[preset].views:
            logger.warning(
                f"{self.path} keeps its model, which is not the preset {preset!r}: "
                f"`congener reencode --preset {preset}` switches it"
            )
        return recipe


def _build_recipe(
    preset: str,
    model: str | Path | None = None,
    weights: str | Path | None = None,
    config: str | Path | None = None,
    stored_recipe: Recipe | None = None,
) -> Recipe:
    recipe = choose_recipe(preset, model, weights, config, stored_recipe)
    # Validate the search section now: once stored, an error in it would fail every search.
    parse_search_config(recipe.search, Path(config or ""))
    return recipe


def _log_notes(source: Source) -> None:
    for note in source.notes:
        logger.warning(note)


def _log_failures(failures: Iterable[Failure]) -> None:
    for failure in failures:
        logger.warning(failure)


def _select_specimens(database: CollectionDatabase, selector: SpecimenSelector) -> list[Specimen]:
    if isinstance(selector, str | Path | int | Specimen):
        selector = [selector]
    return editing.select_specimens(database, selector)


def _label_records(
    records: Sequence[Record], species: str | Lineage | Sequence[str], name_mode: NameMode
) -> list[Record]:
    if isinstance(species, Lineage):
        lineages = [species] * len(records)
    elif isinstance(species, str):
        lineages = [editing.read_new_name(species, name_mode)] * len(records)
    elif len(species) == len(records):
        lineages = read_labels(species, name_mode)
    else:
        raise CongenerError(
            f"species has {len(species)} names for {len(records)} photos: give one for each photo"
        )
    return [
        replace(record, lineage=lineage) for record, lineage in zip(records, lineages, strict=True)
    ]
