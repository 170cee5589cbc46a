"""Export of one view, with its rotations and trained head, as an ONNX file."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from datamodules.errors import CongenerError
from retrieval.config.recipe import ViewConfig
from retrieval.models.encoder import Encoder
from retrieval.models.head import Head
from retrieval.models.onnx_graph import export_graph
from retrieval.siamese.twins import rotate_images, run_encoder

OUTPUT_NAME = "embeddings"
OPSET_VERSION = 17

_MAX_WEIGHT_BYTES = 2_000_000_000  # a protobuf message holds under 2 GiB, graph included


class ViewModule(nn.Module):
    """Computes in torch what `Embedder.embed` computes from a view's crops.

    Args:
        view: The view, with absolute paths.
    """

    def __init__(self, view: ViewConfig) -> None:
        super().__init__()
        self.rotations = view.turns
        self.encoder = Encoder(view)
        self.head = _HeadModule(Head.load(view.head)) if view.head else nn.Identity()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Embed crops.

        Args:
            images: RGB values from 0 to 1, `(B, 3, size, size)`.

        Returns:
            Embeddings `(B, D)`: the head's output, or else its input.
        """
        pixels = 255 * images.permute(0, 2, 3, 1)
        # One batch for all rotations, so that the graph holds the encoder once.
        rotated_pixels = torch.cat([rotate_images(pixels, turns) for turns in self.rotations])
        features = run_encoder(self.encoder, rotated_pixels)
        features_by_rotation = features.reshape(len(self.rotations), -1, int(features.shape[1]))
        embeddings: Tensor = self.head(features_by_rotation.mean(0))
        return embeddings.reshape(-1, int(embeddings.shape[1]))  # declares a fixed D in the graph


class _HeadModule(nn.Module):
    """`Head` as a torch module, which the exporter can trace."""

    alpha: Tensor
    center: Tensor | None
    projection: Tensor | None

    def __init__(self, head: Head) -> None:
        super().__init__()
        arrays = {"alpha": head.alpha, "center": head.centre, "projection": head.projection}
        for name, array in arrays.items():
            self.register_buffer(name, None if array is None else torch.tensor(array).float())

    def forward(self, features: Tensor) -> Tensor:
        if self.center is not None and self.projection is not None:
            features = normalize((features - self.center) @ self.projection, dim=1)
        return features * self.alpha


def export_view(view: ViewConfig, path: Path) -> int:
    """Write the graph of `ViewModule`, with its weights and a dynamic batch size.

    Args:
        view: The view, with absolute paths.
        path: The ONNX file to write.

    Returns:
        The number of dimensions D of an embedding.

    Raises:
        CongenerError: If the encoder is too large, or has an operator that ONNX lacks.
    """
    module = ViewModule(view).requires_grad_(False)
    remedy = "`congener add --model` takes the model directory without an export"
    weight_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise CongenerError(
            f"{path.name} can hold {_MAX_WEIGHT_BYTES:,} bytes of weights, but encoder "
            f"{view.encoder} has {weight_bytes:,}: {remedy}"
        )
    example = torch.zeros(1, 3, view.size, view.size)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        dimension_count: int = module(example).shape[1]
        try:
            export_graph(
                module,
                example,
                path,
                [OUTPUT_NAME],
                opset_version=OPSET_VERSION,
                dynamic_batch=True,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error).partition("\n")[0]
            raise CongenerError(
                f"cannot convert encoder {view.encoder} to ONNX ({reason}): {remedy}"
            ) from error
    return dimension_count
