"""The default twin: a fine-tuned encoder under a projection that takes the pair loss."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import batch_norm, normalize

from datamodules.errors import CongenerError
from retrieval.arrays import LEARNED_SUFFIX, SUFFIX_BY_OUTPUT
from retrieval.config.recipe import ViewConfig
from retrieval.models.head import Head
from retrieval.siamese.fine_tuning import FineTuned
from retrieval.siamese.projection import fit_axes, fit_whitening
from retrieval.siamese.twins import TrainingExamples, ViewArgument, rotate_images, run_encoder

_MAX_INIT_PHOTOS = 1000
_MAX_INIT_PHOTOS_PER_TAXON = 6
_INIT_SHRINKAGE = 1.0
_INIT_WEIGHT_STD = 0.03  # f is normalized, so this only sets the relative size of Adam's steps
# With α = 16/√D, two unrelated unit vectors are at a distance of about 18.
_ALPHA_NUMERATOR = 16.0
_INITIAL_BIAS = 14.0
_VARIANCE_EPSILON = 1e-8
_MIRROR_TURNS = (4,)
_SECOND_LOOK_SUFFIX = "_turned"


class FineTunedWithHead(FineTuned):
    """A twin whose f(x) is a unit-length projection of the fine-tuned encoder's features.

    The projection starts in closed form, so that the first gradients do not distort the encoder.
    The exported view keeps its `metric`. With `discriminant`, a collection scores the encoder's
    features by LDA, and with `l1` it scores α·f by the nearest reference.

    Args:
        view: A view as in a recipe, or the name of a view of the default recipe.
        first_trained: The first module to train, by timm's name, such as `blocks.4`. All later
            ones train too. By default, the whole encoder trains.
        dimensions: The length of f(x). It is limited to one less than the number of photos.
        second_look_turns: If given, the model gains the stage-two view `STAGE_turned`, which runs
            the same weights and averages these rotations. For upright photos it only mirrors.
    """

    is_upright: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        view: ViewArgument,
        first_trained: str | None = None,
        dimensions: int = 256,
        second_look_turns: list[int] | None = None,
    ) -> None:
        super().__init__(view, per_dimension=False)
        if dimensions < 2:
            raise CongenerError(
                f"FineTunedWithHead.dimensions must be at least 2, got {dimensions}"
            )
        if not set(second_look_turns or ()) <= set(range(8)):
            raise CongenerError(
                "FineTunedWithHead.second_look_turns must be quarter turns from 0 to 7, "
                f"got {second_look_turns}"
            )
        self.first_trained = first_trained
        self.dimensions = dimensions
        self.second_look_turns = second_look_turns
        self.register_buffer("is_upright", torch.tensor(False))
        if first_trained:
            self._freeze_earlier_modules(first_trained)

    def _freeze_earlier_modules(self, first_name: str) -> None:
        backbone = self.encoder.backbone
        for name, module in backbone.named_modules():
            if name == first_name:
                return
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        raise CongenerError(
            f"FineTunedWithHead.first_trained: {self.view.encoder} has no module {first_name!r}; "
            f"it has {', '.join(dict(backbone.named_children()))}"
        )

    def initialize(self, examples: TrainingExamples) -> None:
        """Fit the projection to augmented photos, and create α and b.

        Args:
            examples: The training photos of this stage.
        """
        rows = examples.select_rows(_MAX_INIT_PHOTOS_PER_TAXON, _MAX_INIT_PHOTOS)
        features = examples.encode_rows(self.encode, rows, copy_index=1)
        _, taxon_indices = np.unique(examples.labels[rows], return_inverse=True)
        labels = torch.tensor(taxon_indices).to(features.device)
        variance, mean = torch.var_mean(features, 0)
        whitening = fit_whitening((features - mean)[:, None], labels, _INIT_SHRINKAGE)
        axes = whitening @ fit_axes((features - mean) @ whitening, self.dimensions)
        axes *= (variance + _VARIANCE_EPSILON).sqrt()[:, None]  # BatchNorm divides by this

        # The names of these tensors are checkpoint keys.
        self.register_buffer("running_mean", mean)
        self.register_buffer("running_var", variance)
        self.axes = nn.Parameter(axes * _INIT_WEIGHT_STD / axes.std())
        alpha = _ALPHA_NUMERATOR / math.sqrt(axes.shape[1])
        self.create_metric(alpha, _INITIAL_BIAS, axes)

    def set_upright(self, is_upright: bool) -> None:
        """Record `is_upright` in a buffer, so that checkpoints keep it."""
        self.is_upright.fill_(is_upright)

    def encode(self, inputs: Tensor) -> Tensor:
        """Run the encoder and the projection.

        Args:
            inputs: Views `(B, size, size, 3)` from 0 to 255.

        Returns:
            Unit vectors `(B, D')`, or the encoder's features before `initialize`.
        """
        features = run_encoder(self.encoder, inputs)
        return self._project_features(features) if hasattr(self, "axes") else features

    def _project_features(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            standardized = batch_norm(
                features.float(),
                self.running_mean,
                self.running_var,
                training=self.training and len(features) > 1,
                eps=_VARIANCE_EPSILON,
            )
            return normalize(standardized @ self.axes, dim=1)

    def embed_views(self, inputs: Tensor, stage: str) -> dict[str, Tensor]:
        """Compute what a collection would store for each exported view.

        Args:
            inputs: Views `(B, size, size, 3)` from 0 to 255.
            stage: The stage name.

        Returns:
            Embeddings `(B, D)` by key, as from `Embedder.embed`.
        """
        embeddings: dict[str, Tensor] = {}
        for name, view in self.expand_view(self.view, stage).items():
            outputs = [self.encoder(rotate_images(inputs, turns)) for turns in view.turns]
            features = {
                name + suffix: torch.stack([output[key].float() for output in outputs]).mean(0)
                for key, suffix in SUFFIX_BY_OUTPUT.items()
                if key in outputs[0]
            }
            projected = self._project_features(torch.cat(list(features.values()), 1))
            embeddings |= features | {name + LEARNED_SUFFIX: projected * self.alpha}
        return embeddings

    def expand_view(self, view: ViewConfig, stage: str) -> dict[str, ViewConfig]:
        """Add the stage-two view, if there are `second_look_turns`.

        Args:
            view: This twin's view, with or without its trained files.
            stage: The stage name.

        Returns:
            The views by name.
        """
        views = {stage: view}
        if self.second_look_turns:
            turns = _MIRROR_TURNS if self.is_upright else tuple(self.second_look_turns)
            views[stage + _SECOND_LOOK_SUFFIX] = replace(view, turns=turns, second_look=True)
        return views

    def get_learned_view(self) -> ViewConfig:
        """Return the view with its configured metric, and the learned bias."""
        return replace(self.view, bias=self.bias.item())

    def build_head(self, training_digests: NDArray[np.uint64]) -> Head:
        """Convert the learned parameters for inference without PyTorch.

        Args:
            training_digests: The truncated digests of the training photos.

        Returns:
            The head, with BatchNorm merged into its projection.
        """
        scale = (self.running_var + _VARIANCE_EPSILON).rsqrt()
        return replace(
            super().build_head(training_digests),
            centre=self.running_mean.numpy(force=True),
            projection=(scale[:, None] * self.axes).numpy(force=True),
        )
