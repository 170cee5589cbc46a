"""The experiments of Araújo et al. (§4.2) on one leaf dataset."""

from __future__ import annotations

import csv
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from congener.collection import Collection
from congener.reproduce.figures import draw_confusions, draw_feature_maps
from congener.reproduce.rankings import EmbeddedSplit, Ranking
from congener.reproduce.runner import ExperimentRunner
from congener.reproduce.splits import DatasetSplit, split_imbalanced
from congener.reproduce.tables import ResultTable, format_percent
from datamodules.images.photo import Photo
from datamodules.records import Lineage, Rank, Record
from lightning_modules.run_directory import MODEL_DIRECTORY
from retrieval.classification.classifier import Classifier
from retrieval.config.presets import choose_recipe
from retrieval.embedding.embedder import Embedder
from retrieval.identification.pipeline import score_batch
from retrieval.runtime.executor import LoadedRecord

_PAPER_LABEL = "paper's method, here"
_DEFAULT_LABEL = "congener's default"
_ACCURACY_LABEL = "top-1, %"
_METRIC_BY_COLUMN = {"top-1": "top1", "top-3": "top3", "top-5": "top5", "S": "lifeclef_s"}
_NEIGHBOR_COUNTS = (5, 15, 30, 50)  # k in Tables 4 and 5
_REFERENCE_COUNTS = (1, 3, 6)  # per species, in Tables 4 and 5
_MAX_TRAINING_SPECIES = 60  # in Fig. 12
_ADDED_SPECIES_COUNTS = (0, 12, 50, 100, 150, 184)  # in Fig. 12
_MAX_CONFUSIONS = 5
_TIMED_QUERY_COUNT = 5


@dataclass(frozen=True)
class _ExperimentInputs:
    """The models and data that several experiments share.

    Attributes:
        runner: Trains further models.
        split: The references and queries.
        references_path: The references as a table.
        queries_path: The queries as a table.
        paper_run_directory: The training run of `paper`.
        paper_embedder: The model of that run.
        paper: The `whole` view trained on genus pairs, and the `close` view on species pairs.
        swapped: The `whole` view trained on species pairs, and the `close` view on genus pairs.
        default: congener's default model.
        paper_ranking: The queries as `paper` ranks them.
        default_ranking: The queries as `default` ranks them.
        reference_collection: Only the references, under the default model.
        photo_collection: Stores the default model's embeddings of every photo used so far.
    """

    runner: ExperimentRunner
    split: DatasetSplit
    references_path: Path
    queries_path: Path
    paper_run_directory: Path
    paper_embedder: Embedder
    paper: EmbeddedSplit
    swapped: EmbeddedSplit
    default: EmbeddedSplit
    paper_ranking: Ranking
    default_ranking: Ranking
    reference_collection: Collection
    photo_collection: Collection


def run_two_view_experiments(
    runner: ExperimentRunner, split: DatasetSplit, published: Mapping[str, Any]
) -> Iterator[ResultTable]:
    """Train the paper's networks, and compare them with congener's default.

    Args:
        runner: Runs the commands and holds the output directory.
        split: The references and queries.
        published: The dataset's entry in `published.yaml`. Where the paper has no result for this
            dataset, the entry has PlantCLEF's.

    Yields:
        The tables and figures, in the order of the report.
    """
    inputs = _train_and_embed(runner, split)
    yield _evaluate_accuracy(inputs, published["final"])
    yield _evaluate_ranks(inputs, published["taxa"])
    yield from _evaluate_voting(inputs, published["votes"])
    yield _count_stage_two_candidates(inputs, published["candidates"])
    yield from _ablate_views(inputs)
    yield _show_feature_maps(inputs)
    yield _show_confusions(inputs, inputs.swapped, "whole", figure_number=9)
    yield _show_confusions(inputs, inputs.paper, "close", figure_number=10)
    yield _evaluate_imbalance(inputs)
    yield from _evaluate_added_species(inputs, published["added"])


def _train_and_embed(runner: ExperimentRunner, split: DatasetSplit) -> _ExperimentInputs:
    references_path, queries_path = runner.write_split_tables(split)
    paper_run_directory = runner.run_fit("paper", references_path, queries_path)
    paper_embedder = Embedder(choose_recipe(model=paper_run_directory / MODEL_DIRECTORY))
    paper = EmbeddedSplit.from_run(split, paper_run_directory)
    swap_options = _build_rank_options(whole="species", close="genus")
    swapped_run_directory = runner.run_fit("swapped", references_path, queries_path, *swap_options)

    reference_collection = runner.open_collection("references", references_path)
    reference_collection.add(references_path)
    photo_collection = runner.open_collection("photos", references_path)
    photo_collection.merge(reference_collection)
    default = EmbeddedSplit.from_collection(split, photo_collection)
    return _ExperimentInputs(
        runner=runner,
        split=split,
        references_path=references_path,
        queries_path=queries_path,
        paper_run_directory=paper_run_directory,
        paper_embedder=paper_embedder,
        paper=paper,
        swapped=EmbeddedSplit.from_run(split, swapped_run_directory),
        default=default,
        paper_ranking=paper.rank_queries(),
        default_ranking=default.rank_queries(),
        reference_collection=reference_collection,
        photo_collection=photo_collection,
    )


def _build_rank_options(*, whole: Rank, close: Rank) -> list[str]:
    """Return the options that train each view on pairs of the given rank."""
    return [
        f"--data.samplers.whole.init_args.rank={whole}",
        f"--data.samplers.close.init_args.rank={close}",
    ]


def _evaluate_accuracy(
    inputs: _ExperimentInputs, published: Mapping[str, Mapping[str, float]]
) -> ResultTable:
    """Tables 6 and 8: top-k accuracy and the LifeCLEF score."""
    untrained = EmbeddedSplit.from_run(inputs.split, inputs.paper_run_directory, "start")
    metrics_by_method = {
        "paper's method, untrained": untrained.rank_queries().compute_metrics(),
        _PAPER_LABEL: inputs.paper_ranking.compute_metrics(),
        _DEFAULT_LABEL: inputs.runner.run_test(
            "default", "identify.yaml", inputs.reference_collection, inputs.queries_path
        ),
    }
    if config_path := inputs.runner.profile.backbone:
        runner = replace(inputs.runner, profile=replace(inputs.runner.profile, fit=(config_path,)))
        run_directory = runner.run_fit("backbone", inputs.references_path, inputs.queries_path)
        ranking = EmbeddedSplit.from_run(inputs.split, run_directory).rank_queries()
        metrics_by_method["paper's method, on congener's backbone"] = ranking.compute_metrics()
    rows = [{"method": f"published: {method}", **values} for method, values in published.items()]
    for method, metrics in metrics_by_method.items():
        row: dict[str, Any] = {"method": method}
        for column, metric_name in _METRIC_BY_COLUMN.items():
            row[column] = format_percent(metrics[metric_name])
        rows.append(row)
    title = "Tables 6 and 8: accuracy, and the published peers"
    return ResultTable(name="table-6-8", title=title, rows=rows)


def _evaluate_ranks(
    inputs: _ExperimentInputs, published: Mapping[str, Sequence[float]]
) -> ResultTable:
    """Table 3: the accuracy of each view at the rank that it was trained on."""
    # For each rank, the models whose `whole` and `close` views were trained on it.
    models_by_rank: dict[Rank, tuple[EmbeddedSplit, EmbeddedSplit]] = {}
    families = {record.lineage.family for record in inputs.split.references} - {None}
    if len(families) > 1:
        options = _build_rank_options(whole="family", close="family")
        run_directory = inputs.runner.run_fit(
            "family", inputs.references_path, inputs.queries_path, *options
        )
        family_model = EmbeddedSplit.from_run(inputs.split, run_directory)
        models_by_rank["family"] = (family_model, family_model)
    models_by_rank["genus"] = (inputs.paper, inputs.swapped)
    models_by_rank["species"] = (inputs.swapped, inputs.paper)

    rows = []
    for rank, (whole_model, close_model) in models_by_rank.items():
        published_global, published_local = published[rank]
        global_accuracy = whole_model.rank_by_views("whole").compute_accuracy(rank)
        local_accuracy = close_model.rank_by_views("close").compute_accuracy(rank)
        rows.append(
            {
                "rank": rank,
                "published, global": published_global,
                "published, local": published_local,
                "here, global": format_percent(global_accuracy),
                "here, local": format_percent(local_accuracy),
                _DEFAULT_LABEL: format_percent(inputs.default_ranking.compute_accuracy(rank)),
            }
        )
    caption = (
        "Each twin is trained on that rank's pairs, and names a query by its nearest "
        "reference. The published figures are for PlantCLEF."
    )
    title = "Table 3: each rank from each view"
    return ResultTable(name="table-3", title=title, caption=caption, rows=rows)


def _rank_by_vote(inputs: _ExperimentInputs, reference_count: int, k: int) -> Ranking:
    return inputs.paper.limit_references(reference_count).with_neighbor_count(k).rank_queries()


def _evaluate_voting(
    inputs: _ExperimentInputs, published: Mapping[int, Mapping[int, Sequence[float]]]
) -> Iterator[ResultTable]:
    """Tables 4 and 5, and Fig. 6: genus recall and top-1 accuracy by reference count and k."""
    rows: list[dict[str, Any]] = []
    for reference_count in _REFERENCE_COUNTS:
        default_ranking = inputs.default.limit_references(reference_count).rank_queries()
        for k in _NEIGHBOR_COUNTS:
            ranking = _rank_by_vote(inputs, reference_count, k)
            genus_recall = np.isfinite(ranking.get_target_scores()).mean()
            published_recall, published_accuracy = published[reference_count][k]
            rows.append(
                {
                    "references": reference_count,
                    "k": k,
                    "genus listed, published": published_recall,
                    "genus listed, here": format_percent(genus_recall),
                    "species, published": published_accuracy,
                    "species, here": format_percent(ranking.compute_accuracy()),
                    _DEFAULT_LABEL: format_percent(default_ranking.compute_accuracy()),
                }
            )
    caption = "A genus is listed when one of its references is among the k nearest."
    title = "Tables 4 and 5: references and k"
    yield ResultTable(name="table-4-5", title=title, caption=caption, rows=rows)

    column_by_series = {
        "published": "species, published",
        "here": "species, here",
        _DEFAULT_LABEL: _DEFAULT_LABEL,
    }
    curve_rows = {k: {"k": k} for k in _NEIGHBOR_COUNTS}
    for series, column in column_by_series.items():
        for row in rows:
            curve_rows[row["k"]][f"{series}, {row['references']} a species"] = row[column]
    yield ResultTable(
        name="fig-6",
        title="Fig. 6: top-1 against k",
        rows=list(curve_rows.values()),
        chart="lines",
        y_label=_ACCURACY_LABEL,
        show_rows=False,
    )


def _count_stage_two_candidates(
    inputs: _ExperimentInputs, published: Mapping[int, float]
) -> ResultTable:
    """Fig. 7: the mean number of species whose genus gets a vote."""
    rows = []
    for k in _NEIGHBOR_COUNTS:
        row = {"k": k, "published": published.get(k)}
        for reference_count in _REFERENCE_COUNTS:
            is_candidate = np.isfinite(_rank_by_vote(inputs, reference_count, k).scores)
            row[f"here, {reference_count} a species"] = round(is_candidate.sum(1).mean(), 1)
        rows.append(row)
    caption = (
        "The published figures are for PlantCLEF, with six references a species. At most six "
        "references of a genus vote, however many its species have."
    )
    return ResultTable(
        name="fig-7",
        title="Fig. 7: species that reach the second stage",
        caption=caption,
        rows=rows,
        chart="lines",
        y_label="species",
    )


def _ablate_views(inputs: _ExperimentInputs) -> Iterator[ResultTable]:
    """The paper's two claims, and Fig. 8: accuracy without the hierarchy or the second view."""
    genus_whole = (inputs.paper, "whole")
    species_whole = (inputs.swapped, "whole")
    species_close = (inputs.paper, "close")
    one_view = inputs.paper.with_views({"whole": genus_whole, "close": species_whole})
    one_view_ranking = one_view.rank_queries()
    flat = inputs.paper.with_views({"whole": species_whole, "close": species_close})
    rankings = {
        "two views, genus then species: the paper's method": inputs.paper_ranking,
        "the global view for both stages": one_view_ranking,
        "the global view alone, no hierarchy": flat.rank_by_views("whole"),
        "two views, logits summed, no hierarchy": flat.rank_by_views("whole", "close"),
        _DEFAULT_LABEL: inputs.default_ranking,
    }
    rows = [
        {"method": method, "top-1": format_percent(ranking.compute_accuracy())}
        for method, ranking in rankings.items()
    ]
    title = "Does the hierarchy help? Does the second view?"
    yield ResultTable(name="claims", title=title, rows=rows)
    yield _compare_views_by_species(inputs, one_view_ranking)


def _compare_views_by_species(inputs: _ExperimentInputs, one_view_ranking: Ranking) -> ResultTable:
    rankings = {
        "one view": one_view_ranking,
        "two views": inputs.paper_ranking,
        _DEFAULT_LABEL: inputs.default_ranking,
    }
    rows: list[dict[str, Any]] = [
        {"species": species, **accuracies}
        for species, accuracies in _tabulate_accuracy_by_species(rankings).items()
    ]
    rows.sort(key=lambda row: [row[method] for method in rankings])
    improved_count = sum(row["two views"] > row["one view"] for row in rows)
    degraded_count = sum(row["two views"] < row["one view"] for row in rows)
    caption = (
        f"The second view helps {improved_count} species and harms {degraded_count}, "
        f"of {len(rows)}."
    )
    return ResultTable(
        name="fig-8",
        title="Fig. 8: one view against two, by species",
        caption=caption,
        rows=rows,
        chart="dots",
        y_label=_ACCURACY_LABEL,
        show_rows=False,
    )


def _tabulate_accuracy_by_species(rankings: Mapping[str, Ranking]) -> dict[str, dict[str, float]]:
    """Return top-1 percentages by species, then by method."""
    accuracies: dict[str, dict[str, float]] = {}
    for method, ranking in rankings.items():
        for species, accuracy in ranking.compute_accuracy_by_species().items():
            accuracies.setdefault(species, {})[method] = format_percent(accuracy)
    return accuracies


def _show_feature_maps(inputs: _ExperimentInputs) -> ResultTable:
    """Fig. 4: the feature maps of the first query."""
    image_path = inputs.runner.output_directory / "fig-4.png"
    draw_feature_maps(inputs.paper_embedder, inputs.split.queries[0], image_path)
    caption = "The mean of each block's maps."
    return ResultTable(name="fig-4", title="Fig. 4: feature maps", caption=caption)


def _show_confusions(
    inputs: _ExperimentInputs, model: EmbeddedSplit, view_name: str, *, figure_number: int
) -> ResultTable:
    """Fig. 9 and 10: the most frequent confusions of one view."""
    predictions = model.rank_by_views(view_name).predict_lineages()
    queries_by_confusion: dict[tuple[Lineage, Lineage], list[Record]] = {}
    for query, predicted in zip(inputs.split.queries, predictions, strict=True):
        if predicted != query.lineage:
            queries_by_confusion.setdefault((query.lineage, predicted), []).append(query)
    counts = Counter({pair: len(queries) for pair, queries in queries_by_confusion.items()})

    reference_by_lineage = {record.lineage: record for record in inputs.split.references}
    rows = []
    example_pairs = []
    for (target, predicted), count in counts.most_common(_MAX_CONFUSIONS):
        rows.append({"species": target.species, "taken for": predicted.species, "photos": count})
        example_query = queries_by_confusion[target, predicted][-1]
        example_pairs.append((example_query, reference_by_lineage[predicted]))
    name = f"fig-{figure_number}"
    image_path = inputs.runner.output_directory / f"{name}.png"
    image_path.unlink(missing_ok=True)  # or the report would show an earlier run's image
    if example_pairs:
        draw_confusions(inputs.paper_embedder, view_name, example_pairs, image_path)
    return ResultTable(
        name=name,
        title=f"Fig. {figure_number}: species that the `{view_name}` view confuses",
        caption="The commonest." if rows else "There are none.",
        rows=rows,
    )


def _evaluate_imbalance(inputs: _ExperimentInputs) -> ResultTable:
    """Fig. 11: each species' accuracy against its reference count."""
    runner = inputs.runner
    split = split_imbalanced(inputs.split, runner.profile)
    references_path, queries_path = runner.write_split_tables(split, prefix="imbalanced-")
    run_directory = runner.run_fit("imbalanced", references_path, queries_path)
    paper = EmbeddedSplit.from_run(split, run_directory)
    default = EmbeddedSplit.from_collection(split, inputs.photo_collection)
    rankings = {_PAPER_LABEL: paper.rank_queries(), _DEFAULT_LABEL: default.rank_queries()}

    reference_counts = Counter(record.lineage.species for record in split.references)
    rows = [
        {"references": reference_counts[species], **accuracies}
        for species, accuracies in _tabulate_accuracy_by_species(rankings).items()
    ]
    rows.sort(key=lambda row: row["references"])
    midpoint = len(rows) // 2
    summaries = []
    for method in rankings:
        lower_mean = np.mean([row[method] for row in rows[:midpoint]])
        upper_mean = np.mean([row[method] for row in rows[midpoint:]])
        summaries.append(f"{method}, {lower_mean:.1f} and {upper_mean:.1f}")
    caption = (
        f"{len(rows)} species, trained on and matched with all of their references. The paper "
        "finds that few references do no harm. Mean top-1 of the half with fewer and of the "
        f"half with more: {'; '.join(summaries)}."
    )
    return ResultTable(
        name="fig-11",
        title="Fig. 11: imbalance",
        caption=caption,
        rows=rows,
        chart="dots",
        y_label=_ACCURACY_LABEL,
        show_rows=False,
    )


def _evaluate_added_species(
    inputs: _ExperimentInputs, published: Mapping[int, Sequence[float]]
) -> Iterator[ResultTable]:
    """Fig. 12 and Table 7: accuracy and latency as species unseen in training are added."""
    species = sorted({str(record.lineage.species) for record in inputs.split.references})
    run_directory = _train_on_species_subset(inputs, len(species))
    training_species = _read_training_species(run_directory)
    rng = np.random.default_rng(inputs.runner.profile.seed)
    new_species = rng.permutation([name for name in species if name not in training_species])
    paper = EmbeddedSplit.from_run(inputs.split, run_directory)
    default_embedder = Embedder.from_model(inputs.photo_collection.info().model)
    methods = {
        _PAPER_LABEL: (paper, inputs.paper_embedder),
        _DEFAULT_LABEL: (inputs.default, default_embedder),
    }
    for _, embedder in methods.values():
        _warm_up_embedder(embedder, inputs.split.queries[0])

    accuracy_rows = []
    latency_rows = []
    max_added_count = min(len(new_species), _ADDED_SPECIES_COUNTS[-1])
    for added_count in sorted({*_ADDED_SPECIES_COUNTS, max_added_count}):
        published_accuracy, published_seconds = published.get(added_count, (None, None))
        accuracy_row = {"species added": added_count, "published": published_accuracy}
        latency_row = {"species added": added_count, "published": published_seconds}
        if added_count <= len(new_species):
            reference_species = training_species + new_species[:added_count].tolist()
            for method, (model, embedder) in methods.items():
                subset = replace(
                    model.select_species(reference_species),
                    query_rows=model.select_species(training_species).query_rows,
                )
                classifier = subset.fit_classifier()
                ranking = subset.rank_queries(classifier)
                accuracy_row[method] = format_percent(ranking.compute_accuracy())
                latency_row[method] = _measure_latency(embedder, classifier, ranking.queries)
        accuracy_rows.append(accuracy_row)
        latency_rows.append(latency_row)

    caption = (
        f"The twins are trained on {len(training_species)} species, whose queries are scored as "
        "other species of this set join the references. The paper adds LeafSnap's to PlantCLEF's "
        "60."
    )
    yield ResultTable(
        name="fig-12",
        title="Fig. 12: new species",
        caption=caption,
        rows=accuracy_rows,
        chart="lines",
        y_label=_ACCURACY_LABEL,
    )
    caption = (
        f"The median of {_TIMED_QUERY_COUNT} photos. The published times are from another machine."
    )
    title = "Table 7: seconds for one photo"
    yield ResultTable(name="table-7", title=title, caption=caption, rows=latency_rows)


def _train_on_species_subset(inputs: _ExperimentInputs, species_count: int) -> Path:
    """Train on at most half of the species, and return the run directory."""
    training_species_count = max(min(_MAX_TRAINING_SPECIES, species_count // 2), 2)
    return inputs.runner.run_fit(
        "some",
        inputs.references_path,
        inputs.queries_path,
        f"--data.split.share={1 - training_species_count / species_count}",
        "--data.split.hold_out=species",
        f"--data.split.most={len(inputs.split.references)}",
    )


def _read_training_species(run_directory: Path) -> list[str]:
    with (run_directory / "split.csv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file)
        return sorted({row["species"] for row in rows if row["split"] == "training"})


def _warm_up_embedder(embedder: Embedder, record: Record) -> None:
    """Embed `record` in every view, so that no measured latency includes loading an encoder."""
    photo = Photo(record.image)
    specimens = embedder.localize([(photo, photo.clip_box(record.box))])
    embedder.embed(specimens, list(embedder.recipe.views))


def _measure_latency(
    embedder: Embedder, classifier: Classifier, queries: Sequence[Record]
) -> float:
    """Return the median seconds to open and score one photo, over evenly spaced `queries`."""
    durations = []
    for record in queries[:: math.ceil(len(queries) / _TIMED_QUERY_COUNT)]:
        start_time = time.perf_counter()
        photo = Photo(record.image)
        score_batch(embedder, classifier, [LoadedRecord(record, photo, photo.clip_box(record.box))])
        durations.append(time.perf_counter() - start_time)
    return round(median(durations), 3)
