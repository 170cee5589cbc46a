"""Seeded image augmentation with albumentations."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import CongenerError

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise the import asks PyPI for a newer release
import albumentations


@dataclass(frozen=True)
class Augmentation:
    """A pipeline whose result depends only on the image and the seed, in any thread or worker.

    Attributes:
        transforms: The arguments of each albumentations transform, by class name, in order.
    """

    transforms: Mapping[str, Mapping[str, Any]]

    def __post_init__(self) -> None:
        for name, arguments in self.transforms.items():
            try:
                # albumentations only warns about an unknown argument.
                with warnings.catch_warnings(action="error", category=UserWarning):
                    getattr(albumentations, name)(**arguments)
            except (AttributeError, TypeError, ValueError, UserWarning) as error:
                raise CongenerError(
                    f"data.augmentation.{name}: {' '.join(str(error).split())}; "
                    "give an albumentations transform and its arguments"
                ) from error

    def with_quarter_turns(self) -> Augmentation:
        """Return a pipeline that also rotates by a random multiple of 90°, which is lossless."""
        return Augmentation({"RandomRotate90": {"p": 1}, **self.transforms})

    def __call__(self, image: NDArray[np.uint8], seed: int) -> NDArray[np.uint8]:
        """Augment an image.

        Args:
            image: Pixels `(H, W, 3)`.
            seed: Determines every random choice.

        Returns:
            Pixels `(H, W, 3)`.

        Raises:
            CongenerError: The transforms change the shape.
        """
        # A transform holds its random generator, so threads cannot share one.
        transforms = [
            getattr(albumentations, name)(**arguments)
            for name, arguments in self.transforms.items()
        ]
        pipeline = albumentations.Compose(transforms, seed=seed)
        augmented: NDArray[np.uint8] = pipeline(image=image)["image"]
        if augmented.shape != image.shape:
            raise CongenerError(
                f"data.augmentation changes the shape of a view from {image.shape} to "
                f"{augmented.shape}: use transforms that keep its size"
            )
        return augmented
