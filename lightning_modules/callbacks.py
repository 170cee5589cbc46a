"""The callbacks that write the results of a Siamese model: its weights, or its predictions."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.pair_module import PairDataModule
from lightning_modules.distributed import all_gather_items
from lightning_modules.run_directory import MODEL_DIRECTORY, TRAINED_MODEL_DIRECTORY, write_run_file
from lightning_modules.tracking import get_wandb_runs
from lightning_modules.validation import ValidationResult
from lightning_modules.wandb_logging import log_confusions, log_model
from retrieval.arrays import ArrayDict
from retrieval.classification.abstention import MIN_VALIDATION_QUERIES
from retrieval.config.recipe import Recipe
from retrieval.siamese.archive import archive_path
from retrieval.siamese.export import export_model
from retrieval.siamese.twins import Twin

logger = logging.getLogger("congener")

_EMBEDDINGS_FILE = "embeddings.npz"


class ExportableModule(Protocol):
    """What `ExportBestModel` needs from the Lightning module.

    Attributes:
        stages: The twins, by stage name.
        initial_state: The learned parameters before the first step.
        initial_validation: The validation result of `initial_state`.
        training_digests: The digests of the photos that the weights were trained on.
    """

    stages: dict[str, Twin]
    initial_state: dict[str, Tensor]
    initial_validation: ValidationResult
    training_digests: list[str]

    @property
    def data(self) -> PairDataModule:
        """The data module of the fit."""

    @property
    def recipe(self) -> Recipe:
        """The recipe for the current weights."""

    def run_validation(self) -> ValidationResult:
        """Validate the current weights. Every process must call this."""

    def get_learned_state(self) -> dict[str, Tensor]:
        """Return a copy of every tensor that is not pretrained and frozen."""

    def load_learned_state(self, state: Mapping[str, Tensor]) -> None:
        """Set the learned tensors.

        Args:
            state: A result of `get_learned_state`.
        """


class ExportBestModel(Callback):
    """Exports the trained weights, or the initial weights if those validate better."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate, export the model, and log the final metrics.

        Args:
            trainer: Its `default_root_dir` receives the model directory.
            pl_module: An `ExportableModule`. If training made it worse, rank 0 restores its
                initial weights.
        """
        module = cast(ExportableModule, pl_module)
        initial = module.initial_validation
        trained = module.run_validation()
        if not trainer.is_global_zero:
            return

        is_finite = all(tensor.isfinite().all() for tensor in module.get_learned_state().values())
        is_worse = trained.selection_score < initial.selection_score or not is_finite
        model_directory = Path(trainer.default_root_dir, MODEL_DIRECTORY)
        trained_directory = Path(trainer.default_root_dir, TRAINED_MODEL_DIRECTORY)
        summary = _format_metric_changes(initial, trained, int(module.data.is_validation.sum()))
        if is_worse:
            _export_current_weights(module, trained_directory)
            module.load_learned_state(module.initial_state)
            _export_current_weights(module, model_directory)
            logger.warning(
                f"training ended worse than it began ({summary}), so {model_directory} holds the "
                f"initial weights, before any step; the trained weights are in {trained_directory}"
            )
        else:
            _export_current_weights(module, model_directory)
            archive_path(trained_directory)
            logger.info(f"{model_directory} holds the trained model ({summary})")
        exported = initial if is_worse else trained
        if not exported.has_thresholds:
            logger.warning(
                f"{module.data.is_validation.sum()} held-out photos set no thresholds (that takes "
                f"{MIN_VALIDATION_QUERIES}, or more where errors are frequent), so a collection of "
                "only these photos may rank species but answer `unknown`: add other references to "
                "it, or run `congener calibrate`"
            )
        logger.info(f"next: congener add COLLECTION {module.data.path} --model {model_directory}")

        metrics = {}
        for prefix, result in {"start": initial, "trained": trained, "model": exported}.items():
            for name, value in result.metrics.items():
                metrics[f"{prefix}/{name}"] = value
        metrics["model/is_trained"] = float(not is_worse)
        for metric_logger in trainer.loggers:
            metric_logger.log_metrics(dict(metrics), trainer.global_step)  # a logger may modify it
        for run in get_wandb_runs(trainer):
            log_confusions(run, exported, module.data.inputs.records)
            log_model(run, model_directory, exported)


class WritePredictedEmbeddings(Callback):
    """Writes `embeddings.npz` under the Trainer's root directory, if `predict` returns nothing.

    The file has `image` `(N,)`, `box` `(N,)` and `embeddings.STAGE` `(N, D)`, in source order.
    """

    def __init__(self) -> None:
        self._outputs: list[tuple[int, ArrayDict]] = []  # a row, and its embeddings

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep `outputs`, if they belong to a batch of `PairDataModule`."""
        if trainer.predict_loop.return_predictions or not isinstance(outputs, dict):
            return
        arrays = {name: tensor.numpy(force=True) for name, tensor in outputs["embeddings"].items()}
        for index, row in enumerate(outputs["rows"].tolist()):
            self._outputs.append((row, {name: array[index] for name, array in arrays.items()}))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Gather the embeddings of all processes, and write them on rank 0."""
        embeddings_by_row = dict(all_gather_items(trainer, self._outputs))
        self._outputs = []
        if not (embeddings_by_row and trainer.is_global_zero):
            return
        module = cast(ExportableModule, pl_module)
        rows = sorted(embeddings_by_row)
        records = [module.data.prediction_inputs.records[row] for row in rows]
        arrays: dict[str, Any] = {
            "image": [record.name for record in records],
            "box": [str(record.box or "") for record in records],
        }
        for stage in module.stages:
            arrays[f"embeddings.{stage}"] = [embeddings_by_row[row][stage] for row in rows]
        path = Path(trainer.default_root_dir, _EMBEDDINGS_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_run_file(path) as temporary_path:
            np.savez(temporary_path, **arrays)
        logger.info(f"{path} holds the embeddings of {len(rows):,} photos")


def _export_current_weights(module: ExportableModule, directory: Path) -> None:
    export_model(directory, module.recipe, module.stages, module.training_digests)


def _format_metric_changes(
    initial: ValidationResult, trained: ValidationResult, photo_count: int
) -> str:
    changes = [
        f"{name} {initial_value:.4f} → {trained.metrics[name]:.4f}"
        for name, initial_value in initial.metrics.items()
        if name in trained.metrics
    ]
    if not changes:
        return "no photo was left to validate on"
    return f"validation on {photo_count:,} photos: {', '.join(changes)}"
