"""Search's accuracy, leave-one-out in unlabelled collections."""

import json
from collections import defaultdict
from dataclasses import asdict, replace

import numpy as np

from benchmarks.sets import PhotoSet, create_parser, print_table
from benchmarks.trained_models import HALF_OF_SPECIES_OPTIONS, find_training_references, train_model
from congener import Collection, Record
from datamodules.sources.reader import read_source
from retrieval.collection.context import CollectionContext
from retrieval.config.presets import PRESETS
from retrieval.evaluation.search_metrics import SearchEvaluator, compute_search_metrics
from retrieval.search.features.specimen_image import clip_to_box
from retrieval.search.index import SearchIndex
from retrieval.search.queries import SearchRequest
from retrieval.search.searcher import Searcher

RANKINGS = ("baseline", "detector", "combined")
METRICS = ("precision@1", "precision@10", "one_of_all@10", "map")
QUERIES_PER_BATCH = 16  # their detectors share one read of the feature pyramids
PAGE_SIZE = 10  # the hits that a simulated user sees and gives feedback on
MAX_UNSEEN_PHOTOS = 20  # of each species
HIT_COUNT = 2 * PAGE_SIZE


def open_unlabeled_collection(dataset_directory, work_directory):
    """Return a dataset's records, and a searcher over the same photos without labels."""
    records = read_source(dataset_directory / "regions.csv").records
    path = work_directory / f"{dataset_directory.name}-unlabelled.congener"
    Collection(path).add([Record(record.image, record.name) for record in records])
    return records, Searcher(CollectionContext(path))


def add_second_region(query):
    """Add a region of the first one's size, opposite it and half as far from the box's center."""
    region = np.array(query.regions[0])
    specimen_box = np.array(query.photo.image.specimen_box)
    region_center = region[:2] + region[2:] / 2
    specimen_center = specimen_box[:2] + specimen_box[2:] / 2
    corner = specimen_center + (specimen_center - region_center) / 2 - region[2:] / 2
    second_region = clip_to_box(np.concatenate([corner, region[2:]]), query.photo.image.frame)
    return replace(query, regions=(*query.regions, second_region))


def select_shortlist(index, query, excluded_rows):
    return index.select_shortlist(index.rank_candidates(query, excluded_rows), HIT_COUNT)


def rank_rows(index, query, excluded_rows, detector_scores):
    """Run the steps of `Searcher.search` with precomputed scores `(detectors, gallery)`."""
    shortlist = select_shortlist(index, query, excluded_rows)
    return index.fuse_scores(shortlist, detector_scores[:, shortlist.rows]).rows


def score_region_pairs(index, batch):
    """Return scores `(2, gallery)` for each `(row, query)`. Rows on no shortlist score 0."""
    rows = np.unique([select_shortlist(index, query, [row]).rows for row, query in batch])
    detectors = []
    for _, query in batch:
        detectors += index.train_detectors(add_second_region(query))
    scores = np.zeros((2 * len(batch), len(index.gallery)), np.float32)
    scores[:, rows] = index.matcher.score_rows(detectors, rows)
    return np.split(scores, len(batch))


def simulate_searches(index, query, query_row, detector_scores, is_relevant, photos_by_row):
    """Return one page of gallery rows for each way to search, by the name of its table row."""
    baseline_rows = rank_rows(index, query, [query_row], detector_scores[:0])
    first_page = baseline_rows[:PAGE_SIZE]
    liked_rows = first_page[is_relevant[first_page]]
    unliked_rows = first_page[~is_relevant[first_page]]
    feedback_query = replace(
        query,
        like=tuple(photos_by_row[row] for row in liked_rows),
        unlike=tuple(photos_by_row[row] for row in unliked_rows),
    )
    excluded_rows = [query_row, *unliked_rows]
    feedback_rows = rank_rows(index, feedback_query, excluded_rows, detector_scores[:0])
    rankings = {
        "no region": baseline_rows,
        "one region": rank_rows(index, query, [query_row], detector_scores[:1]),
        "two regions": rank_rows(index, query, [query_row], detector_scores[:2]),
        "feedback": feedback_rows,
        "unjudged, no feedback": baseline_rows[PAGE_SIZE:],
        "unjudged, feedback": feedback_rows[~np.isin(feedback_rows, first_page)],
    }
    return {name: rows[:PAGE_SIZE] for name, rows in rankings.items()}


def format_precisions(relevance):
    """Format the precision at 1 and at `PAGE_SIZE` of `relevance` `(queries, PAGE_SIZE)`."""
    return f"{100 * relevance[:, 0].mean():.1f} / {100 * relevance.mean():.1f}"


def measure_accuracy(dataset_directory, work_directory):
    """Print the precision with no, one and two regions, and with relevance feedback."""
    records, searcher = open_unlabeled_collection(dataset_directory, work_directory)
    index = searcher.get_index()
    queries = [searcher.query_encoder.encode_query(record, SearchRequest()) for record in records]
    query_rows = [index.find_query_rows(query.photo)[0] for query in queries]
    gallery_species = np.empty(len(index.gallery), object)
    gallery_species[query_rows] = [record.lineage.species for record in records]
    rows_and_queries = list(zip(query_rows, queries, strict=True))
    photos_by_row = {row: query.photo for row, query in rows_and_queries}

    relevance_by_name = defaultdict(list)
    for start in range(0, len(queries), QUERIES_PER_BATCH):
        batch = rows_and_queries[start : start + QUERIES_PER_BATCH]
        for (row, query), scores in zip(batch, score_region_pairs(index, batch), strict=True):
            is_relevant = gallery_species == gallery_species[row]
            pages = simulate_searches(index, query, row, scores, is_relevant, photos_by_row)
            for name, page_rows in pages.items():
                relevance_by_name[name].append(is_relevant[page_rows])

    development_records = read_source(dataset_directory / "references.csv").records
    development_images = {record.image for record in development_records}
    is_test_query = [record.image not in development_images for record in records]
    table = []
    for name, relevance_rows in relevance_by_name.items():
        relevance = np.array(relevance_rows)
        table.append(
            [name, format_precisions(relevance), format_precisions(relevance[is_test_query])]
        )
    header = [dataset_directory.name, f"all {len(records)}", f"the other {sum(is_test_query)}"]
    print_table(header, table)


def evaluate_index(name, index, records, rankings):
    """Return a table row of `METRICS` for each of `rankings`, over every tenth record."""
    results = SearchEvaluator(index, records).evaluate_queries(records[::10])
    metrics = compute_search_metrics(list(results))
    table = []
    for ranking in rankings:
        percentages = [f"{100 * metrics[f'{ranking}_{metric}']:.1f}" for metric in METRICS]
        table.append([name, ranking, *percentages])
    return table


def measure_shortlist_effect(dataset_directory, work_directory):
    """Print the metrics of `congener evaluate`, with the shortlist and without it."""
    records, searcher = open_unlabeled_collection(dataset_directory, work_directory)
    index = searcher.get_index()
    full_index = SearchIndex(index.gallery, index.embedder, replace(index.config, shortlist=None))
    table = evaluate_index("default", index, records, RANKINGS)
    table += evaluate_index("no shortlist", full_index, records, ["combined"])
    print_table([dataset_directory.name, "ranking", *METRICS], table)


def measure_trained_search(dataset_directory, work_directory):
    """Train on half of the species, and search among photos of the other half."""
    photo_set = PhotoSet(dataset_directory, work_directory)
    recipe = train_model(photo_set, "half", *HALF_OF_SPECIES_OPTIONS)
    training_species = photo_set.get_species()[find_training_references(photo_set, recipe)]
    records_by_species = defaultdict(list)
    for record in read_source(dataset_directory / "regions.csv").records:
        if record.lineage.species not in training_species:
            records_by_species[record.lineage.species].append(record)
    records = [
        record for group in records_by_species.values() for record in group[:MAX_UNSEEN_PHOTOS]
    ]
    view = recipe.views["whole"]
    trained_patches = {"encoder": view.encoder, "weights": view.weights, "planes": 2, "stride": 16}
    variants = {
        "untrained": (PRESETS["default"], {}),
        "trained embeddings": (recipe, {}),
        "trained embeddings and patches": (recipe, {"cells": {"patches": [trained_patches]}}),
    }
    table = []
    for label, (variant, search_config) in variants.items():
        name = f"{dataset_directory.name}-unseen-{'trained' if variant is recipe else 'untrained'}"
        config_path = work_directory / f"{name}.json"
        config_path.write_text(json.dumps(asdict(variant)))
        collection = Collection(work_directory / f"{name}.congener")
        collection.add(records, config=config_path)
        config_path.write_text(json.dumps({"search": search_config}))
        metrics = compute_search_metrics(collection.evaluate_search(records, config=config_path))
        for ranking in RANKINGS:
            percentages = [f"{100 * metrics[f'{ranking}_{metric}']:.1f}" for metric in METRICS]
            table.append([label, ranking, *percentages])
    print_table([f"{dataset_directory.name}, {len(records)} photos", "ranking", *METRICS], table)


BENCHMARKS_BY_PART = {
    "accuracy": measure_accuracy,
    "shortlist": measure_shortlist_effect,
    "trained": measure_trained_search,
}


def main():
    argument_parser = create_parser(__doc__, ["butterflies", "birds"])
    argument_parser.add_argument(
        "--parts", nargs="+", default=list(BENCHMARKS_BY_PART), choices=BENCHMARKS_BY_PART
    )
    arguments = argument_parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for dataset_name in arguments.sets:
        for part in arguments.parts:
            BENCHMARKS_BY_PART[part](arguments.data / dataset_name, arguments.work)


if __name__ == "__main__":
    main()
