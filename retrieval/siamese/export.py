"""Export of trained twins to a model directory for `congener add --model`."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from datamodules.paths import write_atomically
from retrieval.config.presets import MODEL_FORMAT, RECIPE_FILE
from retrieval.config.recipe import Recipe
from retrieval.models.head import truncate_digests
from retrieval.siamese.archive import archive_path
from retrieval.siamese.twins import Twin


def export_model(
    directory: Path, recipe: Recipe, twins: Mapping[str, Twin], training_digests: Iterable[str]
) -> None:
    """Write a model directory atomically, and archive an existing one.

    Args:
        directory: The model directory.
        recipe: The recipe to write. The views of `twins` replace those of the same names.
        twins: The trained twins, by stage name.
        training_digests: The digests of the training photos, which calibration must exclude.
    """
    short_digests = truncate_digests(training_digests)
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        views = dict(recipe.views)
        for stage, twin in twins.items():
            saved_view = twin.save_files(temporary_directory, stage, short_digests)
            views |= twin.expand_view(saved_view, stage)
        content = {"format": MODEL_FORMAT, **asdict(replace(recipe, views=views))}
        recipe_path = temporary_directory / RECIPE_FILE
        recipe_path.write_text(json.dumps(content, indent=2), encoding="utf-8")
        for path in temporary_directory.iterdir():  # safetensors sets owner-only permissions
            shutil.copymode(recipe_path, path)
        archive_path(directory)
