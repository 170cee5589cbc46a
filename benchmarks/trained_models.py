"""Fit models with `lightning fit`, and embed a set with them. Both are cached."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks.sets import TABLE_NAMES, PhotoSet
from congener.shipped_configs import CONFIG_DIRECTORY
from lightning_modules.run_directory import (
    MODEL_DIRECTORY,
    TRAINED_MODEL_DIRECTORY,
    archive_results,
)
from retrieval.arrays import Embeddings, get_view_name
from retrieval.config.presets import choose_recipe
from retrieval.config.recipe import Recipe
from retrieval.embedding.embedder import Embedder
from retrieval.embedding.views import LocalizedSpecimen
from retrieval.models.head import find_training_photos
from retrieval.runtime.executor import map_records

HALF_OF_SPECIES_OPTIONS = ("--data.split.hold_out=species", "--data.split.share=0.5")


def train_model(photo_set: PhotoSet, run_name: str, *options: str) -> Recipe:
    """Fit the default config on the references, and return the recipe of the trained weights."""
    run_directory = photo_set.work_directory / f"{photo_set.name}-{run_name}"
    if not (run_directory / MODEL_DIRECTORY).exists():
        archive_results(run_directory)  # of an interrupted fit
        arguments = [
            f"--config={CONFIG_DIRECTORY / 'default.yaml'}",
            *options,
            f"--data.source={photo_set.get_table_path('references')}",
            f"--trainer.default_root_dir={run_directory}",
        ]
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "congener", "fit", *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
        print(f"{run_directory.name}: {time.perf_counter() - start_time:.0f} s", file=sys.stderr)
    if (run_directory / TRAINED_MODEL_DIRECTORY).exists():
        print(f"{run_directory.name}: validation chose the initial weights")
        return choose_recipe(model=run_directory / TRAINED_MODEL_DIRECTORY)
    return choose_recipe(model=run_directory / MODEL_DIRECTORY)


def remove_training(recipe: Recipe) -> Recipe:
    """Return the same views on their pretrained weights."""
    views = {
        name: replace(view, weights=None, head=None, bias=None)
        for name, view in recipe.views.items()
    }
    return replace(recipe, views=views)


def find_training_references(photo_set: PhotoSet, recipe: Recipe):
    """Return a mask `(M,)` of the photos that the model of `recipe` was trained on."""
    return find_training_photos(recipe, photo_set.compute_digests())


def load_embeddings(photo_set: PhotoSet, recipe: Recipe) -> Embeddings:
    """Embed every photo `(M, D)`, reusing the default model's boxes and its unchanged views."""
    view_names = [name for name, view in recipe.views.items() if view != Recipe().views.get(name)]
    embedder = Embedder(recipe)
    cache_path = photo_set.work_directory / f"{photo_set.name}-{embedder.model.identity}.npz"
    if not cache_path.exists():
        box_by_digest = {
            specimen.digest: specimen.found
            for table_name in TABLE_NAMES
            for specimen in photo_set.build_collection(table_name).specimens()
        }

        def embed_batch(batch):
            specimens = [
                LocalizedSpecimen(photo, frame, box_by_digest[photo.digest])
                for _, photo, frame in batch
            ]
            embeddings = embedder.embed(specimens, view_names)
            return [embeddings.get_row(row) for row in range(len(batch))]

        results = map_records(photo_set.read_records(), embed_batch, embedder.device)
        np.savez(cache_path, **Embeddings.stack([arrays for _, arrays in results]))
    embeddings = Embeddings(np.load(cache_path))
    for key, values in photo_set.load_embeddings().items():
        if get_view_name(key) not in view_names:
            embeddings[key] = values
    return embeddings
