"""What training gives: accuracy, answers, unseen species, and pairs per second."""

import json
import time
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.sets import PhotoSet, create_parser, load_photo_sets, print_table
from benchmarks.speed import print_comparison
from benchmarks.splits import evaluate_answers, fit_on_references, predict_species
from benchmarks.trained_models import (
    HALF_OF_SPECIES_OPTIONS,
    find_training_references,
    load_embeddings,
    remove_training,
    train_model,
)
from congener import Collection
from datamodules.images.photo import Photo
from datamodules.pairs import PairSampler
from retrieval.config.presets import PRESETS
from retrieval.config.recipe import RESNET, ViewConfig
from retrieval.embedding.devices import choose_device
from retrieval.siamese.fine_tuning import FineTuned
from retrieval.siamese.twins import compute_pair_distances

TIMED_STEP_COUNT = 6
BOOTSTRAP_SAMPLE_COUNT = 2000


class QueryResults(NamedTuple):
    """Masks `(Q,)` of the queries."""

    is_correct: np.ndarray
    is_named_to_species: np.ndarray
    is_answered: np.ndarray
    is_answer_correct: np.ndarray


def evaluate_model(photo_set: PhotoSet, recipe, embeddings, in_training_set=None):
    """Identify the queries against the references."""
    reference_rows, query_rows = photo_set.get_split_rows()
    classifier = fit_on_references(photo_set, embeddings, recipe, reference_rows, in_training_set)
    scores = classifier.score_rows(embeddings, query_rows)
    is_correct = predict_species(classifier, scores) == photo_set.get_species()[query_rows]
    lineages = photo_set.get_lineages(query_rows)
    ranks, is_answer_correct = evaluate_answers(classifier, scores, lineages)
    return QueryResults(is_correct, ranks == 0, ranks >= 0, is_answer_correct)


def format_mean_percent(values):
    return f"{100 * values.mean():.1f}" if len(values) else ""


def format_gain(is_correct, is_baseline_correct, species):
    """Format the gain in points, with a 95% interval from resampling species."""
    _, labels = np.unique(species, return_inverse=True)
    gains = np.bincount(labels, is_correct.astype(float) - is_baseline_correct)
    counts = np.bincount(labels)
    samples = np.random.default_rng(0).choice(len(counts), (BOOTSTRAP_SAMPLE_COUNT, len(counts)))
    low, high = np.percentile(100 * gains[samples].sum(1) / counts[samples].sum(1), [2.5, 97.5])
    return f"{100 * gains.sum() / counts.sum():+.1f} ({low:+.1f} to {high:+.1f})"


def select_first_view(recipe, **settings):
    return replace(recipe, views={"whole": replace(recipe.views["whole"], **settings)})


def measure_default_training(sets: dict[str, PhotoSet]):
    """Compare each model with the untrained default."""
    rows = []
    for name, photo_set in sets.items():
        recipe = train_model(photo_set, "default")
        embeddings = load_embeddings(photo_set, recipe)
        in_training_set = find_training_references(photo_set, recipe)
        results = {
            "untrained": evaluate_model(photo_set, PRESETS["default"], photo_set.load_embeddings())
        }
        for label, variant in {
            "trained": recipe,
            "one network": select_first_view(recipe),
            "one network, nearest by ℓ1": select_first_view(recipe, metric="l1"),
        }.items():
            results[label] = evaluate_model(photo_set, variant, embeddings, in_training_set)
        species = photo_set.get_species()[photo_set.get_split_rows()[1]]
        for label, result in results.items():
            rows.append(
                [
                    name,
                    label,
                    format_mean_percent(result.is_correct),
                    format_gain(result.is_correct, results["untrained"].is_correct, species),
                    format_mean_percent(result.is_named_to_species),
                    format_mean_percent(result.is_answer_correct[result.is_answered]),
                ]
            )
    print_table(["set", "model", "top-1", "gain", "named to species", "answers correct"], rows)


def measure_pair_loss(sets: dict[str, PhotoSet]):
    """Compare the model with itself before the first step, scored in the same way."""
    rows = []
    for name, photo_set in sets.items():
        recipe = train_model(photo_set, "default")
        in_training_set = find_training_references(photo_set, recipe)
        initial_recipe = remove_training(recipe)
        models = [(item, load_embeddings(photo_set, item)) for item in (initial_recipe, recipe)]
        species = photo_set.get_species()[photo_set.get_split_rows()[1]]
        for label, select_views in {"all": replace, "one network": select_first_view}.items():
            initial, trained = (
                evaluate_model(
                    photo_set, select_views(item), embeddings, in_training_set
                ).is_correct
                for item, embeddings in models
            )
            accuracies = [format_mean_percent(initial), format_mean_percent(trained)]
            rows.append([name, label, *accuracies, format_gain(trained, initial, species)])
    print_table(["set", "views", "start", "after the pair loss", "gain"], rows)


def measure_unseen_species(sets: dict[str, PhotoSet]):
    """Train on half of the species, and evaluate with the references of all of them."""
    rows = []
    for name, photo_set in sets.items():
        recipe = train_model(photo_set, "half", *HALF_OF_SPECIES_OPTIONS)
        in_training_set = find_training_references(photo_set, recipe)
        species = photo_set.get_species()
        query_species = species[photo_set.get_split_rows()[1]]
        is_seen = np.isin(query_species, species[in_training_set])
        untrained = evaluate_model(photo_set, PRESETS["default"], photo_set.load_embeddings())
        embeddings = load_embeddings(photo_set, recipe)
        trained = evaluate_model(photo_set, recipe, embeddings, in_training_set)
        for label, mask in {"seen": is_seen, "never seen": ~is_seen}.items():
            before = untrained.is_correct[mask]
            after = trained.is_correct[mask]
            gain = format_gain(after, before, query_species[mask])
            rows.append(
                [name, label, format_mean_percent(before), format_mean_percent(after), gain]
            )
    print_table(["set", "species", "untrained", "trained on half", "gain"], rows)


def measure_single_network_speed(sets: dict[str, PhotoSet]):
    """Time `identify` beside the plain baseline, with the model that configs/fast.yaml gives."""
    for name, photo_set in sets.items():
        config_path = photo_set.work_directory / f"{name}-fast.json"
        recipe = select_first_view(train_model(photo_set, "default"))
        config_path.write_text(json.dumps(asdict(recipe)))
        collection = Collection(config_path.with_suffix(".congener"))
        collection.add(photo_set.read_table("references"), config=config_path)
        image_paths = [record.image for record in photo_set.read_table("queries")]
        print_comparison(photo_set, name, image_paths, collection=collection)


def measure_pair_throughput(sets: dict[str, PhotoSet]):
    """Time whole training steps of one network. Nothing is frozen or cached."""
    photo_set = next(iter(sets.values()))
    reference_rows, _ = photo_set.get_split_rows()
    records = [photo_set.read_records()[row] for row in reference_rows]
    rng = np.random.default_rng(0)
    sampler = PairSampler()
    sampler.prepare({row: record.lineage for row, record in enumerate(records)})
    device = choose_device()
    size = 64 if device == "cpu" else 224
    twin = FineTuned(ViewConfig(RESNET, size=size)).to(device)
    optimizer = torch.optim.SGD(twin.parameters(), lr=1e-5)

    def embed_rows(rows):
        photos = (Photo(records[row].image) for row in rows)
        pixels = np.stack([photo.crop_resized(photo.frame, (size, size)) for photo in photos])
        return twin.encode(torch.tensor(pixels, device=device))

    def compute_shared_distances(rows, left, right):
        left_indices = torch.tensor(left, device=device)
        right_indices = torch.tensor(right, device=device)
        return compute_pair_distances(embed_rows(rows), left_indices, right_indices)

    def compute_two_tower_distances(rows, left, right):
        return (embed_rows(rows[left]) - embed_rows(rows[right])).abs().sum(1)

    def run_step(compute_distances, pair_count):
        rows, left, right, is_positive = sampler.draw(pair_count, rng)
        logits = 5 - compute_distances(rows, left, right) / 20
        labels = torch.tensor(is_positive, device=device).float()
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        return logits

    variants = [
        ("two towers", compute_two_tower_distances, 32),
        ("each photo once", compute_shared_distances, 260),
        ("each photo once", compute_shared_distances, 600),
    ]
    table_rows = []
    for label, compute_distances, pair_count in variants:
        run_step(compute_distances, pair_count)  # warm-up
        start_time = time.perf_counter()
        for _ in range(TIMED_STEP_COUNT):
            logits = run_step(compute_distances, pair_count)
        logits.cpu()  # synchronizes with a GPU
        pairs_per_second = TIMED_STEP_COUNT * pair_count / (time.perf_counter() - start_time)
        table_rows.append([label, pair_count, f"{pairs_per_second:.0f}"])
    print_table([f"{size} px on {device}", "pairs a step", "pairs a second"], table_rows)


BENCHMARK_BY_PART = {
    "default": measure_default_training,
    "ablation": measure_pair_loss,
    "unseen": measure_unseen_species,
    "fast": measure_single_network_speed,
    "speed": measure_pair_throughput,
}


def main():
    argument_parser = create_parser(__doc__, ["plankton", "pollen", "moths", "leafsnap"])
    argument_parser.add_argument(
        "--parts", nargs="+", choices=BENCHMARK_BY_PART, default=list(BENCHMARK_BY_PART)
    )
    arguments = argument_parser.parse_args()
    sets = load_photo_sets(arguments)
    for part in arguments.parts:
        BENCHMARK_BY_PART[part](sets)


if __name__ == "__main__":
    main()
