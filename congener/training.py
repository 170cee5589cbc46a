"""Train a model on a collection's own photos, and switch to it if it validates better."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout

from congener.collection import Collection
from congener.lightning_cli import run_lightning_cli
from congener.shipped_configs import CONFIG_DIRECTORY
from congener.training_table import TrainingSplit, split_specimens, write_training_table
from datamodules.errors import CongenerError
from lightning_modules.checkpoints import export_checkpoint
from lightning_modules.run_directory import CHECKPOINT_DIRECTORY, MODEL_DIRECTORY
from retrieval.config.presets import choose_recipe
from retrieval.embedding.devices import choose_device
from retrieval.evaluation.predictions import Prediction
from retrieval.models.head import Head, truncate_digests
from retrieval.runtime.cache import compute_cache_key, create_namespace, get_cache_directory
from retrieval.storage.specimens import Specimen

logger = logging.getLogger("congener")

CONFIG_NAMES_BY_PRESET = {
    "default": ("default.yaml",),
    "fast": ("default.yaml", "fast.yaml"),
    "gpu": ("gpu.yaml",),
}
# Their messages are about the fit's table and directory, which are internal here.
_SILENCED_MODULES = ("archive", "callbacks", "shards")


@dataclass(frozen=True)
class ValidationSummary:
    """One model's results on the held-out photos.

    Attributes:
        top1: The fraction whose first candidate is correct.
        reciprocal_rank: The mean of 1 over the position of the correct species.
        answered: The fraction that are answered with a species.
    """

    top1: float
    reciprocal_rank: float
    answered: float


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_collection`.

    Attributes:
        validation_count: The number of photos that neither model was trained on.
        before: The results of the collection's previous model.
        after: The results of the trained model.
        model_directory: The trained model, in the cache. The next training replaces it.
    """

    validation_count: int
    before: ValidationSummary
    after: ValidationSummary
    model_directory: Path

    @property
    def is_improved(self) -> bool:
        """Whether top-1 accuracy is higher, or equal with a higher reciprocal rank.

        It is False if under half as many photos are named to species. That happens where errors are
        frequent, since only the held-out photos can set the trained model's thresholds.
        """
        if self.after.answered < self.before.answered / 2:
            return False
        before = (self.before.top1, self.before.reciprocal_rank)
        return (self.after.top1, self.after.reciprocal_rank) > before


def train_collection(
    collection: Collection,
    *,
    preset: str = "default",
    config: str | Path | None = None,
    epochs: int | None = None,
) -> TrainingResult:
    """Fine-tune a model on a collection's photos, and switch to it if the result `is_improved`.

    A call with the same photos, labels and arguments resumes an interrupted one.

    Args:
        collection: The collection, whose device is used.
        preset: `default`, `fast` or `gpu`.
        config: A config of `lightning fit` that overrides keys of the preset.
        epochs: Overrides the number of epochs.

    Returns:
        The validation results before and after.

    Raises:
        CongenerError: An argument is invalid, the photos are too few, or another call is running.
    """
    config_paths = _list_config_paths(preset, config)
    if epochs is not None and epochs < 1:
        raise CongenerError(f"epochs must be at least 1, got {epochs}")
    with collection.begin_transaction(write=True):  # an unwritable file fails before the fit
        pass
    recipe = collection.info().model.recipe
    split = split_specimens(collection.specimens(), recipe)
    options = [f"--model.locator={recipe.locator}"]
    if epochs:
        options.append(f"--trainer.max_epochs={epochs}")
    key = compute_cache_key(split.signature, [path.read_bytes() for path in config_paths], options)

    with _open_run_directory(collection, key) as directory:
        model_directory = directory / MODEL_DIRECTORY
        if model_directory.exists():
            logger.info("validating the model that was already trained on these photos")
        else:
            logger.info(
                f"training on {len(split.training):,} photos, and holding out "
                f"{len(split.validation):,} for validation and thresholds; "
                "if this is interrupted, run it again to resume"
            )
            arguments = [*(f"--config={path}" for path in config_paths), *options]
            _run_fit(collection, split, directory, arguments)
        _record_training_photos(model_directory, split.training)
        with _open_reencoded_copy(collection, model_directory) as candidate:
            result = _compare_models(collection, candidate, split, model_directory)
            if result.is_improved:
                collection.adopt_model(candidate)
    return result


def _list_config_paths(preset: str, config: str | Path | None) -> list[Path]:
    if preset not in CONFIG_NAMES_BY_PRESET:
        raise CongenerError(
            f"preset must be one of {', '.join(CONFIG_NAMES_BY_PRESET)}, got {preset!r}"
        )
    paths = [CONFIG_DIRECTORY / name for name in CONFIG_NAMES_BY_PRESET[preset]]
    if config is not None:
        if not Path(config).is_file():
            raise CongenerError(f"config {config} is not a file: give a config of `lightning fit`")
        paths.append(Path(config))
    return paths


@contextmanager
def _open_run_directory(collection: Collection, key: str) -> Iterator[Path]:
    """Lock the collection's runs in the cache, and delete those with another `key`."""
    namespace = f"runs/{compute_cache_key(str(collection.path))}"
    create_namespace(get_cache_directory(), namespace)
    parent = get_cache_directory().absolute() / namespace
    lock = FileLock(parent / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise CongenerError(f"{collection.path} is already training: wait for that run") from error
    try:
        for directory in parent.glob("[!.]*"):
            if directory.name != key:
                shutil.rmtree(directory)
        (parent / key).mkdir(exist_ok=True)
        yield parent / key
    finally:
        lock.release()


def _run_fit(
    collection: Collection, split: TrainingSplit, directory: Path, arguments: Sequence[str]
) -> None:
    """Run or resume the fit. It gets no held-out photo, since `_compare_models` validates."""
    accelerator, _, device_index = choose_device(collection.device).partition(":")
    checkpoint_path = directory / CHECKPOINT_DIRECTORY / "last.ckpt"
    command = [
        "fit",
        *arguments,
        f"--data.source={write_training_table(collection, split.training, directory)}",
        "--data.names=plain",
        "--data.split.share=0",
        f"--trainer.default_root_dir={directory}",
        f"--trainer.accelerator={accelerator}",
        f"--trainer.devices={f'[{device_index}]' if device_index else 1}",
        "--trainer.logger=false",
    ]
    if checkpoint_path.exists():
        logger.info("resuming the interrupted training")
        command.append(f"--ckpt_path={checkpoint_path}")

    def is_shown(record: logging.LogRecord) -> bool:
        return record.module not in _SILENCED_MODULES

    logger.addFilter(is_shown)
    try:
        run_lightning_cli(command)
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning converts it to status 1
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.removeFilter(is_shown)
    if not (directory / MODEL_DIRECTORY).exists():  # the checkpoint was of the last step
        export_checkpoint(checkpoint_path, directory / MODEL_DIRECTORY)
    for path in (checkpoint_path, *directory.glob("*.jpg")):
        path.unlink(missing_ok=True)


def _record_training_photos(model_directory: Path, specimens: Sequence[Specimen]) -> None:
    """Store the digests of the originals, since the fit may have read their thumbnails."""
    digests = truncate_digests(specimen.digest for specimen in specimens)
    for path in {view.head for view in choose_recipe(model=model_directory).views.values()}:
        if path:
            replace(Head.load(path), seen=digests).save(Path(path))


@contextmanager
def _open_reencoded_copy(collection: Collection, model_directory: Path) -> Iterator[Collection]:
    """Yield a temporary copy of the collection under the trained model, with its search config."""
    path = model_directory.with_name("candidate.congener")
    search_path = model_directory.with_name("search.json")
    search_path.write_text(json.dumps({"search": collection.info().model.recipe.search}), "utf-8")
    path.unlink(missing_ok=True)
    try:
        collection.backup(path)
        candidate = Collection(path, collection.device)
        candidate.calibrate(None)  # or `reencode` would warn about the copy's calibration
        candidate.reencode(model=model_directory, config=search_path)
        yield candidate
    finally:
        path.unlink(missing_ok=True)


def _compare_models(
    collection: Collection, candidate: Collection, split: TrainingSplit, model_directory: Path
) -> TrainingResult:
    """Cross-validate both. Each predicts only the photos that its model was not trained on."""
    before, after = (
        {
            prediction.photo.id: prediction
            for prediction in model.evaluate().predictions
            if isinstance(prediction.photo, Specimen)
        }
        for model in (collection, candidate)
    )
    ids = before.keys() & after.keys() & {specimen.id for specimen in split.validation}
    if not ids or not candidate.prepare_classifier().abstention.is_calibrated:
        raise CongenerError(
            f"only {len(ids)} held-out photos are not near-duplicates of training photos, which is "
            "too few to set thresholds, so the collection is unchanged: add other individuals"
        )
    return TrainingResult(
        validation_count=len(ids),
        before=_summarize_predictions([before[specimen_id] for specimen_id in ids]),
        after=_summarize_predictions([after[specimen_id] for specimen_id in ids]),
        model_directory=model_directory,
    )


def _summarize_predictions(predictions: Sequence[Prediction]) -> ValidationSummary:
    positions = [prediction.position for prediction in predictions]
    return ValidationSummary(
        top1=fmean(position == 1 for position in positions),
        reciprocal_rank=fmean(1 / position if position else 0 for position in positions),
        answered=fmean(prediction.answer_rank == "species" for prediction in predictions),
    )
