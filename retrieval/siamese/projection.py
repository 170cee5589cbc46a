"""A trained linear projection of a frozen encoder, which is cheap enough for a laptop."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize

from datamodules.errors import CongenerError
from retrieval.models.head import Head
from retrieval.siamese.twins import TrainingExamples, Twin, ViewArgument

# The sample of training photos that the initial projection is fitted to.
_MAX_INIT_PHOTOS = 3000
_MAX_INIT_PHOTOS_PER_TAXON = 12


class Projected(Twin):
    """A twin whose f(x) is an L2-normalized linear projection of the view's frozen embedding.

    The projection is initialized in closed form: it whitens the within-taxon variation,
    augmentations included, and keeps the principal subspace of the whitened photos.

    Args:
        view: A view as in a recipe, or the name of a view of the default recipe.
        dimensions: The length of f(x). It is limited to one less than the number of photos.
        shrinkage: Added to the within-taxon variances before whitening, as a fraction of their
            mean.
        dropout: The fraction of the whitened dimensions that training drops from each photo.
        per_dimension: Learn one α for each dimension.
    """

    trunk = "network"
    lr_scale = 50.0  # the projection starts near its optimum, so it needs smaller steps than α

    def __init__(
        self,
        view: ViewArgument,
        dimensions: int = 192,
        shrinkage: float = 0.05,
        dropout: float = 0.5,
        per_dimension: bool = True,
    ) -> None:
        super().__init__(view, per_dimension)
        if dimensions < 2:
            raise CongenerError(f"Projected.dimensions must be at least 2, got {dimensions}")
        if shrinkage <= 0:
            raise CongenerError(f"Projected.shrinkage must be positive, got {shrinkage}")
        if not 0 <= dropout < 1:
            raise CongenerError(f"Projected.dropout must be at least 0 and under 1, got {dropout}")
        self.dimensions = dimensions
        self.shrinkage = shrinkage
        self.dropout = dropout

    def initialize(self, examples: TrainingExamples) -> None:
        """Fit the initial projection, and then α and b.

        Args:
            examples: The training photos of this stage.
        """
        rows = examples.select_rows(_MAX_INIT_PHOTOS_PER_TAXON, _MAX_INIT_PHOTOS)
        copies = [examples.load_inputs(rows, index) for index in range(examples.copy_count)]
        features = torch.stack(copies, 1).float()
        _, taxon_indices = np.unique(examples.labels[rows], return_inverse=True)
        labels = torch.tensor(taxon_indices).to(features.device)

        center = features.mean((0, 1))
        whitening = fit_whitening(features - center, labels, self.shrinkage)
        axes = fit_axes((features.mean(1) - center) @ whitening, self.dimensions)
        self.center = nn.Parameter(center, requires_grad=False)
        self.whitening = nn.Parameter(whitening, requires_grad=False)
        self.axes = nn.Parameter(axes)  # the name is a checkpoint key

        self.train()  # α and b must fit the distances under dropout, which the loss receives
        super().initialize(examples)

    def encode(self, inputs: Tensor) -> Tensor:
        """Project frozen embeddings.

        Args:
            inputs: The encoder's cached embeddings `(B, D)`.

        Returns:
            Unit vectors `(B, D')`, or `inputs` before `initialize` has fitted the projection.
        """
        if not hasattr(self, "axes"):
            return inputs
        # Whitening amplifies low-variance directions, which half precision would round away.
        with torch.autocast(inputs.device.type, enabled=False):
            whitened = (inputs.float() - self.center) @ self.whitening
            return normalize(dropout(whitened, self.dropout, self.training) @ self.axes, dim=1)

    def build_head(self, training_digests: NDArray[np.uint64]) -> Head:
        """Convert the learned parameters for inference without PyTorch.

        Args:
            training_digests: The truncated digests of the training photos.

        Returns:
            The head, with the whitening and the axes merged into one matrix.
        """
        return replace(
            super().build_head(training_digests),
            centre=self.center.numpy(force=True),
            projection=(self.whitening @ self.axes).numpy(force=True),
        )


def fit_whitening(features: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """Fit the matrix that whitens the within-taxon variation.

    Args:
        features: Centered features `(N, copies, D)`.
        labels: Taxon indices `(N,)`, which count from 0 without gaps.
        shrinkage: Added to the within-taxon variances, as a fraction of their mean.

    Returns:
        The matrix `(D, D)`.
    """
    variance = features.square().mean((0, 1))
    scale = (variance + variance.median() + 1e-12).rsqrt()
    membership = nn.functional.one_hot(labels).float()
    taxon_means = membership.T @ features.mean(1) / membership.sum(0)[:, None]
    residuals = ((features - taxon_means[labels, None]) * scale).flatten(0, 1)
    covariance = residuals.T @ residuals / len(residuals)
    identity = torch.eye(len(covariance), device=features.device)
    ridge = shrinkage * covariance.diagonal().mean() + 1e-4
    cholesky_factor = torch.linalg.cholesky(covariance + ridge * identity, upper=True)
    whitening: Tensor = torch.linalg.solve_triangular(
        cholesky_factor, scale.diag(), upper=True, left=False
    )
    return whitening


def fit_axes(features: Tensor, max_dimensions: int) -> Tensor:
    """Fit a basis of the principal subspace.

    The basis is rotated at random, because ℓ1 along the principal axes overweights those of low
    variance.

    Args:
        features: Centered features `(N, D)`.
        max_dimensions: The upper limit of D'.

    Returns:
        The basis `(D, D')`.
    """
    dimensions = min(max_dimensions, len(features) - 1, features.shape[1])
    _, eigenvectors = torch.linalg.eigh(features @ features.T)
    principal_axes = normalize(features.T @ eigenvectors[:, -dimensions:], dim=0)
    noise = torch.randn(dimensions, dimensions, generator=torch.Generator().manual_seed(0))
    rotation: Tensor = torch.linalg.qr(noise).Q
    return principal_axes @ rotation.to(features.device)
