"""Siamese training: the twins of all stages learn from pairs, under one optimizer."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from datamodules.augmentation import Augmentation
from datamodules.errors import CongenerError
from datamodules.pair_module import PairBatch, PairDataModule
from datamodules.pairs import RowIndices
from datamodules.records import Record
from datamodules.stage_inputs import StageInputProvider
from lightning_modules import checkpoints
from lightning_modules.callbacks import ExportableModule, ExportBestModel, WritePredictedEmbeddings
from lightning_modules.distributed import all_gather_items, get_device_name
from lightning_modules.fusions import Calibrated, Fusion
from lightning_modules.run_directory import PrepareRunDirectory
from lightning_modules.tracking import get_wandb_runs
from lightning_modules.validation import ValidationResult, compute_validation_result
from lightning_modules.wandb_logging import log_distances
from retrieval.arrays import ArrayDict, Embeddings
from retrieval.config.presets import PRESETS, resolve_paths
from retrieval.config.recipe import Locator, Recipe, ViewConfig
from retrieval.embedding.embedder import Embedder
from retrieval.siamese.input_cache import CachedInputs, InputCacheBuilder
from retrieval.siamese.losses import StageLoss
from retrieval.siamese.orientation import detect_upright_photos
from retrieval.siamese.parameter_groups import (
    ParameterGroup,
    create_cosine_scheduler,
    create_optimizer,
)
from retrieval.siamese.twins import (
    TrainingExamples,
    Twin,
    ViewArgument,
    build_learned_views,
    parse_view,
)

logger = logging.getLogger("congener")

_RANGE_TOLERANCE = 0.25  # for the overshoot of resampling or added noise


class SiameseLightningModule(LightningModule):
    """Trains the ℓ1-logistic metric, and exports it to `model` under the Trainer's root directory.

    Args:
        stages: A twin for each view, coarse to fine. The data module has a sampler for each name.
        locator: How the specimen is localized, in training and by the exported model.
        loss: The pair loss of the stages that are not in `losses`. It takes the pairs' logits
            `(P,)` and labels `(P,)`, 1 for a positive pair and 0 for a negative one. By default,
            binary cross-entropy (Eq. 2). A `StageLoss` is used as it is.
        fusion: How the stages' scores are fused. By default, `Calibrated`.
        optimizer: One optimizer for all stages.
        scheduler: Stepped after each optimizer step.
        losses: The losses and miners of single stages, by stage name.
        parameter_groups: Optimizer settings for the parameters that match a pattern.
        frozen_views: Untrained views that the model has after the stages' views, each as in a
            recipe or by the name of a view of the default recipe.
        warmup: In place of a `scheduler`: the fraction of the steps over which the learning rate
            rises linearly. It then falls to 0 along a cosine.
        orientation: With `any`, the stages that take pixels also train on quarter turns. `auto`
            chooses between that and `upright` on the training photos.

    Attributes:
        initial_state: The learned tensors before the first step. `setup` sets it in a fit.
        initial_validation: The validation result of `initial_state`. `setup` sets it in a fit.
        training_digests: The digests of the photos that the weights were trained on.
    """

    initial_state: dict[str, Tensor]
    initial_validation: ValidationResult

    def __init__(
        self,
        stages: dict[str, Twin],
        locator: Locator = Recipe.locator,
        loss: nn.Module | None = None,
        fusion: Fusion | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = None,
        losses: dict[str, StageLoss] | None = None,
        parameter_groups: list[ParameterGroup] | None = None,
        frozen_views: dict[str, ViewArgument] | None = None,
        warmup: float | None = None,
        orientation: Literal["auto", "upright", "any"] | None = None,
    ) -> None:
        super().__init__()
        if warmup is not None and not 0 <= warmup < 1:
            raise CongenerError(f"model.warmup must be at least 0 and under 1, got {warmup}")
        self.warmup = warmup
        self.orientation = orientation
        self.frozen_views = _parse_frozen_views(frozen_views or {}, stages)
        views = {stage: twin.view for stage, twin in stages.items()} | self.frozen_views
        try:
            self.untrained_recipe = replace(PRESETS["default"], locator=locator, views=views)
            self.twins = nn.ModuleDict(stages)  # the name prefixes the checkpoint keys
        except (ValueError, KeyError) as error:
            raise CongenerError(f"model.stages: {error}") from error
        self.stages = stages
        loss = loss or nn.BCEWithLogitsLoss()
        stage_losses = _complete_losses(stages, losses or {}, loss)
        if (losses or {}).keys() != stages.keys():  # otherwise DDP would find it unused
            self.loss = loss  # the name prefixes the checkpoint keys
        self.losses = nn.ModuleDict(stage_losses)
        self.fusion = fusion or Calibrated()
        self.fusion.apply_to_recipe(self.untrained_recipe)  # rejects invalid settings early
        self.parameter_groups = [
            ParameterGroup(**group) if isinstance(group, Mapping) else group
            for group in parameter_groups or []
        ]
        self.training_digests: list[str] = []
        self._create_optimizer = optimizer
        self._create_scheduler = scheduler
        self._validation_outputs: list[tuple[int, ArrayDict]] = []  # a row, and its embeddings
        self._latest_validation: tuple[int, ValidationResult] | None = None  # with its step
        self.strict_loading = False  # checkpoints omit the pretrained weights

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Rebuild a model from a checkpoint alone, without running code from it.

        Args:
            checkpoint_path: A checkpoint of this class.
            map_location: As for `torch.load`. By default, the model is on the CPU.
            hparams_file: Unsupported, because the checkpoint describes the model.
            strict: Unused: the stages must always match.
            weights_only: As for `torch.load`. By default, True.
            **kwargs: Constructor arguments. The checkpoint supplies `stages`, `locator`,
                `fusion` and `frozen_views`; to train further, give the losses and the optimizer.

        Returns:
            The model, in evaluation mode.

        Raises:
            CongenerError: The checkpoint is invalid, or names a class that is not imported.
        """
        if hparams_file is not None:
            raise CongenerError(
                f"hparams_file must be None, got {hparams_file}: pass keyword arguments instead"
            )
        checkpoint = checkpoints.read_checkpoint(
            checkpoint_path, map_location or "cpu", weights_only is not False
        )
        specification = inspect.getfullargspec(cls.__init__)
        names = {"stages", "locator", "fusion", "frozen_views"}.difference(kwargs)
        if not specification.varkw:  # a subclass may construct its own
            names.intersection_update(specification.args + specification.kwonlyargs)
        with checkpoints.report_invalid_checkpoint(checkpoint_path):
            if "stages" in names:
                kwargs["stages"] = checkpoints.build_stages(checkpoint)
            if "locator" in names:
                kwargs["locator"] = checkpoint[checkpoints.MODEL_KEY]["locator"]
            if "frozen_views" in names:
                kwargs["frozen_views"] = checkpoints.get_frozen_views(checkpoint)
            if "fusion" in names:
                kwargs["fusion"] = checkpoints.build_fusion(checkpoint)
        module = cls(**kwargs)
        with checkpoints.report_invalid_checkpoint(checkpoint_path):
            module.on_load_checkpoint(checkpoint)
        module.load_learned_state(checkpoint["state_dict"])
        return module.to(next(iter(checkpoint["state_dict"].values())).device).eval()

    @property
    def data(self) -> PairDataModule:
        """The data module of the Trainer."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, PairDataModule):
            raise CongenerError(
                f"{type(self).__name__} needs a PairDataModule as the Trainer's datamodule, "
                f"got {type(data).__name__}: pass the data module itself, not its loaders"
            )
        return data

    @property
    def recipe(self) -> Recipe:
        """The recipe that scores the embeddings of the current weights."""
        views = build_learned_views(self.stages) | self.frozen_views
        return self.fusion.apply_to_recipe(replace(self.untrained_recipe, views=views))

    def prepare_inputs(
        self, records: Sequence[Record], augmentation: Augmentation, copies: int, seed: int
    ) -> CachedInputs:
        """Localize photos and cache the output of frozen layers. Every process must call this.

        Args:
            records: The photos.
            augmentation: The training augmentation.
            copies: The number of augmented copies to cache for a stage with frozen layers.
            seed: Determines those copies.

        Returns:
            The inputs of the readable photos.
        """
        self.to(self.trainer.strategy.root_device)
        builder = InputCacheBuilder(
            embedder=Embedder(self.untrained_recipe, get_device_name(self.trainer)),
            twins=self.stages,
            augmentation=augmentation,
            copies=copies,
            seed=seed,
        )
        # Each node fills a whole cache, because nodes need not share a disk.
        builder.fill_cache(records, self.trainer.local_rank, self.trainer.num_devices)
        self.trainer.strategy.barrier()
        return builder.load_inputs(records)

    def forward(self, images: Tensor, stage: str | None = None) -> Tensor:
        """Embed images. They are resized to each stage's size, but neither localized nor cropped.

        Args:
            images: RGB floats `(N, 3, H, W)` from 0 to 1, as `PairDataModule` yields them.
            stage: The stage to run. By default, the embeddings of all are concatenated.

        Returns:
            α·f `(N, D)`, whose ℓ1 distance is the learned metric. Before a fit or a checkpoint,
            the features of the pretrained encoder.

        Raises:
            CongenerError: The shape, type or range of `images` is wrong, or `stage` is unknown.
        """
        _validate_images(images)
        if stage is not None and stage not in self.stages:
            raise CongenerError(f"stage must be one of {', '.join(self.stages)}, got {stage!r}")
        names = list(self.stages) if stage is None else [stage]
        return torch.cat([self.stages[name].embed_images(images) for name in names], 1)

    def setup(self, stage: str) -> None:
        """In a fit, initialize the twins that have no weights yet, and validate them.

        Args:
            stage: Lightning's stage.
        """
        if stage != "fit":
            return
        self._latest_validation = None
        self._select_orientation()
        self._initialize_twins()
        self._add_training_digests(self._get_data_digests())
        self.initial_state = self.get_learned_state()
        self.initial_validation = self.run_validation()
        self.train()

    def configure_optimizers(self) -> Any:
        """Return the optimizer of the trainable parameters, with its scheduler if there is one."""
        optimizer = create_optimizer(self, self.parameter_groups, self._create_optimizer)
        if self._create_scheduler is not None:
            scheduler = self._create_scheduler(optimizer)
        elif self.warmup is not None:
            step_count = self.trainer.estimated_stepping_batches
            scheduler = create_cosine_scheduler(optimizer, step_count, self.warmup)
        else:
            return optimizer
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def configure_callbacks(self) -> list[Callback]:
        """Return the callbacks that write the results of `fit` and `predict`."""
        return [PrepareRunDirectory(), ExportBestModel(), WritePredictedEmbeddings()]

    def training_step(self, batch: dict[str, PairBatch]) -> Tensor:
        """Compute and log the loss of each stage.

        Args:
            batch: The pairs of each stage, by stage name.

        Returns:
            The sum of the stages' losses.
        """
        metrics: dict[str, Tensor] = {}
        for stage, pairs in batch.items():
            torch.manual_seed(pairs.seed)  # so that a resumed run gets the same dropout masks
            twin = self.stages[stage]
            embeddings = twin.encode(twin.convert_batch(pairs.images)).float()
            terms = self.losses[stage](
                twin,
                embeddings,
                labels=pairs.labels[pairs.rank],
                pairs=(pairs.left, pairs.right, pairs.same),
                parent_labels=pairs.parent_labels,
            )
            metrics |= {f"train/{stage}/{name}": value for name, value in terms.items()}
        total_loss = torch.stack([metrics[f"train/{stage}/loss"] for stage in batch]).sum()
        self.log_dict(metrics, sync_dist=True)
        self.log("train/loss", total_loss, prog_bar=True, sync_dist=True)
        return total_loss

    def on_validation_start(self) -> None:
        """Reject training photos, and initialize the twins if no fit or checkpoint has."""
        if self.trainer.state.fn != "fit":
            self._reject_training_photos(self.data.is_validation)
        self._ensure_initialized()

    def on_test_start(self) -> None:
        """Reject training photos, and initialize the twins if no fit or checkpoint has."""
        self._reject_training_photos(self.data.get_test_mask())
        self._ensure_initialized()

    def on_predict_start(self) -> None:
        """Warn if neither a fit nor a checkpoint has initialized the twins."""
        if not self._is_initialized:
            logger.warning("the model is untrained: for trained weights, give ckpt_path")

    def validation_step(self, batch: dict[str, PairBatch]) -> None:
        """Embed photos, and keep the embeddings until the end of the epoch.

        Args:
            batch: The same photos for each stage, by stage name.
        """
        rows = next(iter(batch.values())).rows.tolist()
        if not rows:  # a padding batch
            return
        embeddings = Embeddings()
        for stage, pairs in batch.items():
            twin = self.stages[stage]
            for key, values in twin.embed_views(twin.convert_batch(pairs.images), stage).items():
                embeddings[key] = values.numpy(force=True)
        for index, row in enumerate(rows):
            frozen_embeddings = self._inputs.load_frozen_embeddings(row)
            self._validation_outputs.append((row, embeddings.get_row(index) | frozen_embeddings))

    def test_step(self, batch: dict[str, PairBatch]) -> None:
        """Do the same as `validation_step`.

        Args:
            batch: The same photos for each stage, by stage name.
        """
        self.validation_step(batch)

    def predict_step(
        self, batch: dict[str, PairBatch] | Tensor | Sequence[Tensor], dataloader_idx: int = 0
    ) -> dict[str, Any] | Tensor:
        """Embed photos.

        Args:
            batch: A batch of `PairDataModule`, or images for `forward`, alone or first in a tuple.
            dataloader_idx: Unused.

        Returns:
            For images, the result of `forward`. Otherwise `rows` `(N,)`, which index the data
            module's `prediction_inputs.records`, and `embeddings` `(N, D)` by stage name.
        """
        if isinstance(batch, dict):
            return {"rows": next(iter(batch.values())).rows, "embeddings": self._embed_batch(batch)}
        embeddings: Tensor = self(batch if isinstance(batch, Tensor) else batch[0])
        return embeddings

    def on_validation_epoch_end(self) -> None:
        """Log the `val/` metrics and the distance histograms."""
        if self.trainer.sanity_checking:
            self._validation_outputs = []
            return
        result = self._finish_validation(self.data.is_validation)
        self._latest_validation = (self.global_step, result)
        self._log_result("val", result)
        for run in get_wandb_runs(self.trainer):
            log_distances(run, result, self.global_step)

    def on_test_epoch_end(self) -> None:
        """Log the `test/` metrics."""
        self._log_result("test", self._finish_validation(self.data.get_test_mask()))

    def run_validation(self) -> ValidationResult:
        """Validate outside Lightning's loop, as is needed before the first step and after the last.

        Every process must call this. It leaves the module in evaluation mode.

        Returns:
            The result over all processes.
        """
        self.eval()
        if self._latest_validation and self._latest_validation[0] == self.global_step:
            return self._latest_validation[1]
        self._run_validation_steps(self.data.val_dataloader())
        return self._finish_validation(self.data.is_validation)

    def get_learned_state(self) -> dict[str, Tensor]:
        """Return a CPU copy of every tensor that is not pretrained and frozen."""
        state = self._get_trainable_state()
        for stage, twin in self.stages.items():
            for name, tensor in twin.get_fixed_state().items():
                state[f"twins.{stage}.{name}"] = tensor.to("cpu", copy=True)
        return state

    def load_learned_state(self, state: Mapping[str, Tensor]) -> None:
        """Set the learned tensors.

        Args:
            state: A result of `get_learned_state`.
        """
        self._latest_validation = None
        self.load_state_dict(state, strict=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Omit the pretrained weights from a checkpoint, and describe the model in it.

        Args:
            checkpoint: Its `state_dict` is replaced by the trainable parameters.
        """
        checkpoint["state_dict"] = self._get_trainable_state()
        checkpoint[checkpoints.MODEL_KEY] = checkpoints.describe_model(
            self.stages, self.untrained_recipe, self.fusion, self.training_digests
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the twins, which may have no parameters yet.

        Args:
            checkpoint: A checkpoint of the same stages.

        Raises:
            CongenerError: The checkpoint belongs to other stages.
        """
        has_description = checkpoints.MODEL_KEY in checkpoint
        if not has_description and not self._is_initialized:
            logger.warning(
                "the checkpoint is from release 0.2.0, so a part of the model is refitted: "
                f"data.source ({self.data.path}) must be the training source of its run"
            )
            self._initialize_twins()
            self._add_training_digests(self._get_data_digests())
        checkpoints.restore_stages(self.stages, checkpoint)
        if has_description:
            self._add_training_digests(checkpoints.get_training_digests(checkpoint))

    @property
    def _is_initialized(self) -> bool:
        return all(twin.is_initialized for twin in self.stages.values())

    @property
    def _inputs(self) -> CachedInputs:
        return cast(CachedInputs, self.data.inputs)  # the result of `prepare_inputs`

    def _select_orientation(self) -> None:
        """Apply `orientation` to the augmentation and to the twins."""
        if self.orientation is None or not self._inputs.pixel_stages:
            return
        is_upright = self.orientation == "upright"
        if self.orientation == "auto":
            stage = self._inputs.pixel_stages[0]
            self._inputs.augmentation = Augmentation({}).with_quarter_turns()
            is_upright = detect_upright_photos(
                self.stages[stage].view, self._build_training_examples(stage), self.device
            )
            is_upright = self.trainer.strategy.broadcast(is_upright)
        augmentation = self.data.augmentation
        self._inputs.augmentation = (
            augmentation if is_upright else augmentation.with_quarter_turns()
        )
        for twin in self.stages.values():
            twin.set_upright(is_upright)

    def _initialize_twins(self) -> None:
        if not hasattr(self.data, "inputs"):  # `predict` prepares no training photos
            self.data.setup("fit")
        for name, twin in self.stages.items():
            if not twin.is_initialized:
                torch.manual_seed(self.data.seed)  # every process must start with the same weights
                twin.eval()
                twin.initialize(self._build_training_examples(name))
                twin.train(self.training)

    def _ensure_initialized(self) -> None:
        if self._is_initialized:
            return
        logger.warning("the model is untrained: for trained weights, give ckpt_path")
        with torch.inference_mode(False):  # a later fit must be able to train the new parameters
            self._initialize_twins()
        self._add_training_digests(self._get_data_digests())

    def _reject_training_photos(self, is_held_out: NDArray[np.bool_]) -> None:
        """Metrics on photos that the weights were trained on would be too high."""
        inputs = self.data.inputs
        rows = np.flatnonzero(is_held_out & np.isin(inputs.digests, self.training_digests))
        if len(rows):
            raise CongenerError(
                f"the model was trained on {len(rows):,} of the held-out photos, such as "
                f"{inputs.records[rows[0]].name}: keep the fit's data.split and data.seed, "
                "or give data.test_source other photos"
            )

    def _get_data_digests(self) -> list[str]:
        return [self.data.inputs.digests[row] for row in self.data.training_rows]

    def _add_training_digests(self, digests: Sequence[str]) -> None:
        known_digests = set(self.training_digests)
        self.training_digests += [digest for digest in digests if digest not in known_digests]

    def _get_trainable_state(self) -> dict[str, Tensor]:
        return {
            name: parameter.detach().to("cpu", copy=True)
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def _embed_batch(self, batch: Mapping[str, PairBatch]) -> dict[str, Tensor]:
        """Return the embeddings by stage name, or nothing for a padding batch."""
        embeddings = {}
        for stage, pairs in batch.items():
            if len(pairs.rows):
                twin = self.stages[stage]
                embeddings[stage] = twin(twin.convert_batch(pairs.images))
        return embeddings

    def _run_validation_steps(self, batches: Iterable[Any]) -> None:
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            for batch in batches:
                self.validation_step(self.transfer_batch_to_device(batch, self.device, 0))

    def _log_result(self, prefix: str, result: ValidationResult) -> None:
        metrics = {f"{prefix}/{name}": value for name, value in result.metrics.items()}
        self.log_dict(metrics, sync_dist=True, reduce_fx="max")  # every process has the same values

    def _build_training_examples(self, stage: str) -> TrainingExamples:
        inputs = self.data.inputs
        rank = self.data.samplers[stage].rank
        rows = []
        taxa = []
        for row in self.data.training_rows:
            if taxon := inputs.records[row].lineage.get_taxon(rank):
                rows.append(row)
                taxa.append(taxon)
        _, labels = np.unique(taxa, return_inverse=True)
        order = np.argsort(labels, kind="stable")
        sorted_rows = np.array(rows)[order]

        def load_inputs(indices: RowIndices, copy_index: int) -> Tensor:
            # Modulo the number of cached copies, each photo's seed is the copy index.
            seeds = copy_index + indices * (1 + self.data.copies) if copy_index else None
            batch = inputs.load_batch(stage, sorted_rows[indices], seeds)
            return torch.from_numpy(batch).to(self.device)

        return TrainingExamples(
            labels=labels[order], copy_count=1 + self.data.copies, load_inputs=load_inputs
        )

    def _finish_validation(self, is_held_out: NDArray[np.bool_]) -> ValidationResult:
        """Embed the references, gather and clear the steps' outputs, and compute their metrics."""
        if not is_held_out.any():
            return ValidationResult({})
        self._run_validation_steps(self.data.get_reference_loader())
        embeddings_by_row = dict(all_gather_items(self.trainer, self._validation_outputs))
        self._validation_outputs = []
        return compute_validation_result(
            self.data, self.recipe, self.fusion, embeddings_by_row, is_held_out
        )


def _validate_images(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise CongenerError(
            "images must be floats (N, 3, H, W) from 0 to 1, "
            f"got {images.dtype} {tuple(images.shape)}"
        )
    if torch.compiler.is_compiling() or not len(images):  # a graph cannot branch on values
        return
    minimum, maximum = images.detach().aminmax()
    if minimum < -_RANGE_TOLERANCE or maximum > 1 + _RANGE_TOLERANCE:
        raise CongenerError(
            f"images must be from 0 to 1, got {minimum:.3g} to {maximum:.3g}: "
            "divide pixels by 255, and leave the standardization to the model"
        )


def _parse_frozen_views(
    views: Mapping[str, ViewArgument], stages: Mapping[str, Twin]
) -> dict[str, ViewConfig]:
    for stage, twin in stages.items():
        for name in views.keys() & twin.expand_view(twin.view, stage).keys():
            raise CongenerError(
                f"model.frozen_views has {name!r}, which is a view of model.stages.{stage}: "
                "rename one of them, or set model.frozen_views to null"
            )
    return {name: resolve_paths(parse_view(view), Path()) for name, view in views.items()}


def _complete_losses(
    stages: Mapping[str, Twin], losses: Mapping[str, StageLoss], default_loss: nn.Module
) -> dict[str, StageLoss]:
    for stage, loss in losses.items():
        if stage not in stages:
            raise CongenerError(
                f"model.losses has {stage!r}, which is not a stage: give {', '.join(stages)}"
            )
        if not isinstance(loss, StageLoss):
            raise CongenerError(
                f"model.losses.{stage} must be a StageLoss, got {type(loss).__name__}: "
                "give it as the pair_loss or the embedding_loss of a StageLoss"
            )
    stage_loss = default_loss if isinstance(default_loss, StageLoss) else StageLoss(default_loss)
    return {stage: losses.get(stage) or stage_loss for stage in stages}


if TYPE_CHECKING:  # Lightning passes the module untyped, so have mypy check its protocols here
    _input_provider_type: type[StageInputProvider] = SiameseLightningModule
    _exportable_type: type[ExportableModule] = SiameseLightningModule
