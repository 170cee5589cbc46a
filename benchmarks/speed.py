"""`congener identify` beside the plain baseline, as fresh processes run one after the other."""

import csv
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest.mock import patch

import joblib
import numpy as np
from PIL import Image

from benchmarks import baseline
from benchmarks.sets import PhotoSet, create_parser, load_photo_sets, print_table
from congener import Collection
from retrieval.config.recipe import EncoderConfig
from retrieval.embedding.embedder import Embedder
from retrieval.runtime.threads import get_pool_size

AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
MATRIX_SIZE = 2048

# A child's peak memory starts from its parent's, so the parent is this minimal script.
PEAK_MEMORY_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    peak_gigabytes: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_gigabytes:.2f} GB"


@dataclass(frozen=True)
class EncoderCall:
    image_count: int
    seconds: float


def measure_process(module: str, *arguments, environment=None) -> ProcessUsage:
    """Run `python -m module` in a fresh process, with `environment` added to its variables."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    # Offline, so that no request to the hub is timed.
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **(environment or {})}
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command],
        capture_output=True,
        text=True,
        env=variables,
        check=True,
    )
    seconds = time.perf_counter() - start_time
    return ProcessUsage(seconds, peak_gigabytes=int(process.stderr.split()[-1]) / 1e9)


def save_random_baseline(photo_set: PhotoSet, model_name: str) -> Path:
    """Save a classifier fitted on noise: its speed does not depend on its coefficients."""
    species = np.unique(photo_set.get_species()).repeat(3)
    dimension = 384 if model_name == baseline.DINO else 768
    embeddings = np.random.default_rng(0).random((len(species), dimension))
    classifier_path = photo_set.work_directory / "baseline.joblib"
    joblib.dump(baseline.fit_classifier(embeddings, species), classifier_path)
    return classifier_path


def print_comparison(
    photo_set: PhotoSet,
    label: str,
    image_paths,
    *,
    model_name=baseline.DINO,
    environment=None,
    preset="default",
    collection=None,
):
    """Time the baseline and congener on `image_paths`, and print one table row."""
    table_path = photo_set.work_directory / "timed.csv"
    with table_path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(("image", "species"))
        writer.writerows((path.absolute(), "") for path in image_paths)
    classifier_path = save_random_baseline(photo_set, model_name)
    collection = collection or photo_set.build_collection(preset=preset)
    collection.warm_up()
    baseline_usage = measure_process(
        "benchmarks.baseline", model_name, classifier_path, table_path, environment=environment
    )
    congener_usage = measure_process(
        "congener", "identify", collection.path, table_path, "--format=csv", environment=environment
    )
    speedup = baseline_usage.seconds / congener_usage.seconds
    print(
        f"| {len(image_paths):,} {label} | {baseline_usage} | {congener_usage} | {speedup:.2f} × |",
        flush=True,
    )


def list_query_paths(photo_set: PhotoSet, step: int = 1) -> list[Path]:
    return baseline.read_image_paths(photo_set.get_table_path("queries"))[::step]


def measure_cold_start(photo_set: PhotoSet):
    for _ in range(2):  # the first run fills the system's page cache for both programs
        print_comparison(photo_set, "photo", list_query_paths(photo_set)[:1])
    help_seconds = median(measure_process("congener", "--help").seconds for _ in range(5))
    print(f"| `--help` | | {help_seconds:.2f} s | |")


def measure_batches(photo_set: PhotoSet):
    print_comparison(photo_set, "photos", list_query_paths(photo_set, step=10))
    print_comparison(photo_set, "photos", list_query_paths(photo_set))


def measure_avx2(photo_set: PhotoSet):
    query_paths = list_query_paths(photo_set)
    print_comparison(
        photo_set, "photos, limited to AVX2", query_paths, environment=AVX2_ENVIRONMENT
    )


def measure_vit_b(photo_set: PhotoSet):
    query_paths = list_query_paths(photo_set, step=10)
    print_comparison(photo_set, "photos, beside ViT-B/16", query_paths, model_name=baseline.VIT_B)


def measure_accurate_preset(photo_set: PhotoSet):
    query_paths = list_query_paths(photo_set, step=10)
    print_comparison(photo_set, "photos, `--preset accurate`", query_paths, preset="accurate")


def measure_large_photos(photo_set: PhotoSet):
    """Enlarge queries to 12 megapixels, with noise that gives a camera's file size, about 4 MB."""
    noise = np.random.default_rng(0).integers(0, 14, (3000, 4000, 1), np.uint8)
    large_paths = []
    for index, query_path in enumerate(list_query_paths(photo_set, step=20)):
        large_path = photo_set.work_directory / f"{photo_set.name}-large-{index}.jpg"
        if not large_path.exists():
            image = Image.open(query_path).convert("RGB")
            pixels = np.asarray(image.resize((4000, 3000), Image.Resampling.BILINEAR))
            Image.fromarray(np.minimum(pixels, 241) + noise).save(large_path, quality=92)
        large_paths.append(large_path)
    print_comparison(photo_set, "JPEGs of 12 megapixels", large_paths * 20)  # decoded every time


def profile_encoders(collection: Collection, query_paths):
    """Identify photos, and return the calls of each encoder and the total wall time in seconds."""
    calls_by_encoder: dict[EncoderConfig, list[EncoderCall]] = defaultdict(list)
    run_encoder = Embedder.run_encoder

    def run_timed_encoder(embedder, config, images):
        start_time = time.perf_counter()
        outputs = run_encoder(embedder, config, images)
        call = EncoderCall(len(images), time.perf_counter() - start_time)
        calls_by_encoder[config].append(call)
        return outputs

    with patch.object(Embedder, "run_encoder", run_timed_encoder):
        start_time = time.perf_counter()
        collection.identify(query_paths)
        return calls_by_encoder, time.perf_counter() - start_time


def measure_peak_gigaflops() -> float:
    """Return the best rate of five float32 matrix products."""
    import torch

    matrix = torch.rand(MATRIX_SIZE, MATRIX_SIZE)
    min_seconds = math.inf
    for _ in range(5):
        start_time = time.perf_counter()
        torch.matmul(matrix, matrix)
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return 2 * MATRIX_SIZE**3 / min_seconds / 1e9


def count_flops(config: EncoderConfig) -> int:
    """Return the floating-point operations of an encoder for one image."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from retrieval.models.encoder import Encoder

    with FlopCounterMode(display=False) as counter:
        Encoder(config)(torch.zeros(1, config.size, config.size, 3))
    return counter.get_total_flops()


def measure_encoders(photo_set: PhotoSet):
    """Print each encoder's fraction of the thread time, and its rate beside the peak rate."""
    collection = photo_set.build_collection()
    query_paths = list_query_paths(photo_set, step=10)
    collection.identify(query_paths)  # loads the encoders
    calls_by_encoder, wall_seconds = profile_encoders(collection, query_paths)
    thread_count = get_pool_size()
    rows = [["float32 matrix product", "", "", "", f"{measure_peak_gigaflops():.0f}"]]
    for name, config in collection.info().model.recipe.get_encoders().items():
        image_count = sum(call.image_count for call in calls_by_encoder[config])
        thread_seconds = sum(call.seconds for call in calls_by_encoder[config])
        seconds_per_image = thread_seconds / max(image_count, 1) / thread_count
        rows.append(
            [
                name,
                f"{image_count / len(query_paths):.0%}",
                f"{1000 * seconds_per_image:.0f}",
                f"{thread_seconds / (wall_seconds * thread_count):.0%}",
                f"{count_flops(config) / seconds_per_image / 1e9:.0f}" if image_count else "",
            ]
        )
    print()
    print_table(["network", "photos", "ms each", "of the time", "GFLOP/s"], rows)


BENCHMARK_BY_PART = {
    "cold": measure_cold_start,
    "batch": measure_batches,
    "avx2": measure_avx2,
    "vit_b": measure_vit_b,
    "accurate": measure_accurate_preset,
    "large": measure_large_photos,
    "networks": measure_encoders,
}


def main():
    argument_parser = create_parser(__doc__, ["moths"])
    argument_parser.add_argument(
        "--parts", nargs="+", choices=BENCHMARK_BY_PART, default=list(BENCHMARK_BY_PART)
    )
    arguments = argument_parser.parse_args()
    for photo_set in load_photo_sets(arguments).values():
        print(f"| {photo_set.name} | baseline | congener | speed |\n|---|---|---|---|")
        for part in arguments.parts:
            BENCHMARK_BY_PART[part](photo_set)


if __name__ == "__main__":
    main()
