"""The base class of the Siamese networks, with their weighted ℓ1 distance (Eq. 1)."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn.functional import interpolate

from datamodules.errors import CongenerError
from datamodules.pairs import RowIndices
from retrieval.arrays import LEARNED_SUFFIX, SUFFIX_BY_OUTPUT
from retrieval.classification.similarity import L1Metric
from retrieval.config.presets import resolve_paths
from retrieval.config.recipe import Recipe, ViewConfig
from retrieval.embedding.embedder import Embedder
from retrieval.embedding.views import LocalizedSpecimen
from retrieval.models.encoder import Encoder
from retrieval.models.head import Head

# A view, its fields as in YAML, or the name of a view of the default recipe.
ViewArgument: TypeAlias = ViewConfig | str | dict[str, Any]

# The sample of training photos whose distances initialize α and b.
_MAX_INIT_PHOTOS = 192
_MAX_INIT_PHOTOS_PER_TAXON = 4
_INIT_BATCH_SIZE = 32


@dataclass(frozen=True)
class TrainingExamples:
    """The training photos of one stage, sorted by taxon.

    Attributes:
        labels: The taxon index `(N,)` of each photo, in ascending order.
        copy_count: The number of versions of each photo. Copy 0 is not augmented.
        load_inputs: Takes indices `(B,)` into `labels` and a copy index, and returns the inputs
            `(B, ...)` of `Twin.encode`.
    """

    labels: RowIndices
    copy_count: int
    load_inputs: Callable[[RowIndices, int], Tensor]

    def select_rows(self, max_per_taxon: int, max_total: int) -> RowIndices:
        """Select the first photos of each taxon.

        Args:
            max_per_taxon: The maximum number of photos of one taxon.
            max_total: The maximum number of photos. Later taxa are dropped to meet it.

        Returns:
            Ascending indices into `labels`.
        """
        taxon_starts = np.searchsorted(self.labels, self.labels)
        index_in_taxon = np.arange(len(self.labels)) - taxon_starts
        return np.flatnonzero(index_in_taxon < max_per_taxon)[:max_total]

    @torch.no_grad()
    def encode_rows(
        self, encode: Callable[[Tensor], Tensor], rows: RowIndices, copy_index: int
    ) -> Tensor:
        """Encode photos in batches.

        Args:
            encode: Computes features `(B, D)` from the result of `load_inputs`.
            rows: Indices `(N,)` into `labels`.
            copy_index: 0 for no augmentation.

        Returns:
            float32 features `(N, D)`.
        """
        batches = np.array_split(rows, math.ceil(len(rows) / _INIT_BATCH_SIZE))
        return torch.cat([encode(self.load_inputs(batch, copy_index)).float() for batch in batches])


class Twin(nn.Module, ABC):
    """The shared-weight network that embeds both photos of a pair.

    The probability that two photos show one taxon is p = σ(b − ‖α·(f(x) − f(y))‖₁). A subclass
    implements f in `encode`. If its first layers are frozen, it names them in `trunk`, and then
    receives their cached output instead of pixels. A checkpoint can rebuild a subclass that keeps
    each constructor argument in an attribute of the same name.

    Args:
        view: A view as in a recipe, or the name of a view of the default recipe.
        per_dimension: Learn one α for each dimension. The paper has a scalar α.

    Attributes:
        trunk: A name for the frozen layers, which is part of the cache key. Empty for no caching.
        lr_scale: The step size of α and b, relative to that of the other parameters.
    """

    initial_alpha: Tensor
    initial_bias: Tensor
    trunk = ""
    lr_scale = 1.0

    def __init__(self, view: ViewArgument, per_dimension: bool = True) -> None:
        super().__init__()
        self.view = resolve_paths(parse_view(view), Path())
        if self.view.head:
            raise CongenerError(
                f"view.head must be unset, got {self.view.head}: training creates a new head, "
                "so remove it from the view"
            )
        self.per_dimension = per_dimension

    @property
    def is_initialized(self) -> bool:
        """Whether α and b exist: `initialize` has run, or a checkpoint was loaded."""
        return hasattr(self, "log_factor")

    @property
    def alpha(self) -> Tensor:
        """The positive weights α: `(D,)`, or `(1,)` without `per_dimension`."""
        return self.initial_alpha * (self.lr_scale * self.log_factor).exp()

    @property
    def bias(self) -> Tensor:
        """The scalar b, which is the logit of a pair at distance 0."""
        return self.initial_bias + self.lr_scale * self.offset

    @abstractmethod
    def encode(self, inputs: Tensor) -> Tensor:
        """Compute f.

        Args:
            inputs: Views `(B, size, size, 3)` from 0 to 255, or the output of `run_trunk`.

        Returns:
            Embeddings `(B, D)`.
        """

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute α·f.

        Args:
            inputs: As for `encode`.

        Returns:
            Embeddings `(B, D)`, in float32: a sum of thousands of differences needs the precision.
            Before `initialize`, they are the pretrained encoder's.
        """
        embeddings = self.encode(inputs).float()
        return embeddings * self.alpha if self.is_initialized else embeddings

    def convert_batch(self, images: Tensor) -> Tensor:
        """Convert the `images` of a `PairBatch` to the inputs of `encode`.

        Args:
            images: RGB floats `(B, 3, size, size)` from 0 to 1, or the output of `run_trunk`.

        Returns:
            The inputs `(B, ...)`.
        """
        return images if self.trunk else _convert_to_pixels(images)

    def embed_images(self, images: Tensor) -> Tensor:
        """Compute α·f from images, including any frozen layers.

        Args:
            images: RGB floats `(B, 3, H, W)` from 0 to 1. They are resized to the view's size.

        Returns:
            Embeddings `(B, D)`, as from `forward`.
        """
        size = (self.view.size, self.view.size)
        if images.shape[2:] != size:
            images = interpolate(images.float(), size, mode="bilinear", antialias=True)
        pixels = _convert_to_pixels(images)
        embeddings: Tensor = self(self.forward_trunk(pixels) if self.trunk else pixels)
        return embeddings

    def forward_trunk(self, pixels: Tensor) -> Tensor:
        """Compute what `run_trunk` caches, in torch. Override both or neither.

        Args:
            pixels: Views `(B, size, size, 3)` from 0 to 255.

        Returns:
            The features `(B, ...)` that `encode` takes.
        """
        with torch.inference_mode(False):  # the encoder outlives an inference-mode caller
            encoder = self._frozen_encoder.to(pixels.device)
        features = [run_encoder(encoder, rotate_images(pixels, turns)) for turns in self.view.turns]
        return torch.stack(features).mean(0)

    @cached_property
    def _frozen_encoder(self) -> Encoder:
        """Loaded on first use, and not a submodule, because training never runs it."""
        return Encoder(self.view).requires_grad_(False)

    def get_fixed_state(self) -> dict[str, Tensor]:
        """Return the tensors that are neither trainable nor pretrained parameters, by name."""
        excluded_ids = {id(tensor) for tensor in self.parameters() if tensor.requires_grad}
        for module in self.modules():
            if isinstance(module, Encoder):
                excluded_ids.update(map(id, module.parameters()))
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if id(tensor) not in excluded_ids
        }

    def restore_state(self, trainable: Mapping[str, Tensor], fixed: Mapping[str, Tensor]) -> None:
        """Load saved tensors, and create those that `initialize` would have created.

        Args:
            trainable: The trainable parameters, by name.
            fixed: A result of `get_fixed_state`.
        """
        if not self.is_initialized:
            existing_names = self.state_dict().keys()
            for name, tensor in trainable.items():
                if name not in existing_names:
                    self.register_parameter(name, nn.Parameter(tensor.clone()))
            for name, tensor in fixed.items():
                if name not in existing_names:
                    self.register_buffer(name, tensor.clone())
        self.load_state_dict({**trainable, **fixed}, strict=False)

    def run_trunk(
        self, specimens: Sequence[LocalizedSpecimen], embedder: Embedder, stage: str
    ) -> NDArray[Any]:
        """Run the frozen layers. By default, run the whole encoder exactly as `identify` does.

        Args:
            specimens: B specimens, which may be augmented.
            embedder: The embedder of the untrained views.
            stage: The name of this twin's view in `embedder`.

        Returns:
            The features `(B, ...)` to cache.
        """
        return np.hstack(list(embedder.embed(specimens, [stage]).values()))

    def initialize(self, examples: TrainingExamples) -> None:
        """Fit α and b as an untrained collection would, and create their learned corrections.

        Args:
            examples: The training photos of this stage.
        """
        rows = examples.select_rows(_MAX_INIT_PHOTOS_PER_TAXON, _MAX_INIT_PHOTOS)
        embeddings = examples.encode_rows(self.encode, rows, copy_index=0)
        _, taxon_starts = np.unique(examples.labels[rows], return_index=True)
        metric = L1Metric.fit(embeddings.cpu().numpy(), np.append(taxon_starts, len(rows)))
        bias, alpha = metric.coefficients.tolist()
        self.create_metric(alpha, bias, embeddings)

    def create_metric(self, alpha: float, bias: float, embeddings: Tensor) -> None:
        """Create α and b, with their learned corrections.

        Args:
            alpha: The initial α.
            bias: The initial b.
            embeddings: Any tensor `(N, D)` with the device, the type and the length D of f.
        """
        # The names of these tensors are checkpoint keys.
        self.register_buffer("initial_alpha", embeddings.new_tensor(alpha))
        self.register_buffer("initial_bias", embeddings.new_tensor(bias))
        alpha_size = embeddings.shape[1] if self.per_dimension else 1
        self.log_factor = nn.Parameter(embeddings.new_zeros(alpha_size))
        self.offset = nn.Parameter(embeddings.new_zeros(()))

    def set_upright(self, is_upright: bool) -> None:
        """Receive the orientation of the photos before a fit. By default, it is ignored.

        Args:
            is_upright: False if training rotates the photos by quarter turns.
        """

    def embed_views(self, inputs: Tensor, stage: str) -> dict[str, Tensor]:
        """Compute the embeddings that the exported views are scored on.

        Args:
            inputs: As for `encode`.
            stage: The stage name.

        Returns:
            Embeddings `(B, D)` by key. `STAGE.learned` is α·f.
        """
        embeddings = self(inputs)
        return {stage: embeddings, stage + LEARNED_SUFFIX: embeddings}

    def expand_view(self, view: ViewConfig, stage: str) -> dict[str, ViewConfig]:
        """List the views that this twin adds to a model. By default, only its own.

        Args:
            view: This twin's view, with or without its trained files.
            stage: The stage name.

        Returns:
            The views by name.
        """
        return {stage: view}

    def get_learned_view(self) -> ViewConfig:
        """Return the view with the metric and bias that score the embeddings of `forward`."""
        return replace(self.view, metric="l1", bias=self.bias.item())

    def build_head(self, training_digests: NDArray[np.uint64]) -> Head:
        """Convert the learned parameters for inference without PyTorch.

        Args:
            training_digests: The truncated digests of the training photos.

        Returns:
            The head that maps the encoder's output to α·f.
        """
        return Head(self.alpha.numpy(force=True), training_digests)

    def save_files(
        self, directory: Path, stage: str, training_digests: NDArray[np.uint64]
    ) -> ViewConfig:
        """Write the learned weights.

        Args:
            directory: The model directory.
            stage: The stage name, which prefixes the file names.
            training_digests: The truncated digests of the training photos.

        Returns:
            The view that names the files, relative to `directory`.
        """
        file_name = f"{stage}.head.safetensors"
        self.build_head(training_digests).save(directory / file_name)
        return replace(self.get_learned_view(), head=file_name)


def build_learned_views(twins: Mapping[str, Twin]) -> dict[str, ViewConfig]:
    """Collect the views that score the embeddings of `Twin.embed_views`.

    Args:
        twins: Initialized twins, by stage name.

    Returns:
        The views by name, without their trained files.
    """
    views: dict[str, ViewConfig] = {}
    for stage, twin in twins.items():
        views |= twin.expand_view(twin.get_learned_view(), stage)
    return views


def parse_view(view: ViewArgument) -> ViewConfig:
    """Convert the `view` argument of a twin.

    Args:
        view: A view, its fields by name, or the name of a view of the default recipe.

    Returns:
        The view.

    Raises:
        CongenerError: The name, a key or a value is invalid.
    """
    if isinstance(view, ViewConfig):
        return view
    if isinstance(view, str):
        default_views = Recipe().views
        if view not in default_views:
            raise CongenerError(
                f"there is no default view {view!r}: give {', '.join(default_views)}"
            )
        return default_views[view]
    try:
        return TypeAdapter(ViewConfig).validate_python(
            dict(view) if isinstance(view, Mapping) else view
        )
    except ValidationError as error:
        details = error.errors()[0]
        key_path = ".".join(map(str, ("view", *details["loc"])))
        raise CongenerError(
            f"{key_path}: {details['msg']}, got {details['input']!r}; docs/models.md lists the keys"
        ) from error


def _convert_to_pixels(images: Tensor) -> Tensor:
    """Convert the images of a batch to the input of an encoder.

    Args:
        images: RGB floats `(B, 3, H, W)` from 0 to 1.

    Returns:
        RGB floats `(B, H, W, 3)` from 0 to 255.
    """
    return images.permute(0, 2, 3, 1).contiguous().float() * 255


def rotate_images(images: Tensor, quarter_turns: int) -> Tensor:
    """Rotate images as `ViewConfig.turns` defines. The ONNX exporter lacks `torch.rot90`.

    Args:
        images: `(B, H, W, 3)`.
        quarter_turns: Counterclockwise. From 4 on, the images are mirrored first.

    Returns:
        The rotated images.
    """
    if quarter_turns >= 4:
        images = images.flip(2)
    for _ in range(quarter_turns % 4):
        images = images.flip(2).transpose(1, 2)
    return images


def run_encoder(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Compute the features that a head takes.

    Args:
        encoder: The encoder of a view.
        pixels: Views `(B, size, size, 3)` from 0 to 255.

    Returns:
        Features `(B, D)`: the top layer, then the pooled intermediate layers, if any.
    """
    outputs = encoder(pixels)
    return torch.cat([outputs[name] for name in SUFFIX_BY_OUTPUT if name in outputs], 1)


def compute_pair_distances(embeddings: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Compute the ℓ1 distance of each pair.

    Args:
        embeddings: Embeddings `(B, D)`.
        left: The row `(P,)` of each pair's first photo.
        right: The row `(P,)` of each pair's second photo.

    Returns:
        Distances `(P,)`.
    """
    # Unlike plain indexing, index_select has a deterministic gradient.
    return (embeddings.index_select(0, left) - embeddings.index_select(0, right)).abs().sum(1)
