"""Measure on the references whether their orientation helps to identify them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from retrieval.arrays import FloatArray, IndexArray, l2_normalize
from retrieval.classification.similarity import LDAMetric
from retrieval.config.recipe import ViewConfig
from retrieval.models.encoder import Encoder
from retrieval.siamese.twins import TrainingExamples, run_encoder

logger = logging.getLogger("congener")

_MAX_PHOTOS = 240
_MAX_PHOTOS_PER_TAXON = 6
# Perched birds and resting moths retain 0.73; leaves, plankton and pollen 0.96 or more.
_MIN_RETAINED_MARGIN = 0.87


def detect_upright_photos(
    view: ViewConfig, examples: TrainingExamples, device: torch.device
) -> bool:
    """Test whether the photos share an orientation, and log the result.

    Args:
        view: The view whose pretrained encoder is used.
        examples: The training photos. Copy 1 is rotated by a random quarter turn.
        device: The device of `examples`.

    Returns:
        True if rotation makes the photos harder to identify, or if they are too few to tell.
    """
    encoder = Encoder(view).to(device)
    retained_margin = measure_retained_margin(partial(run_encoder, encoder), examples)
    is_upright = retained_margin < _MIN_RETAINED_MARGIN
    logger.info(
        f"training {'keeps the photos upright' if is_upright else 'rotates the photos'}: rotated "
        f"references are {retained_margin:.0%} as distinct from other species as unrotated ones, "
        f"and rotation requires {_MIN_RETAINED_MARGIN:.0%}"
    )
    return is_upright


def measure_retained_margin(
    encode: Callable[[Tensor], Tensor], examples: TrainingExamples
) -> float:
    """Compare augmented queries with unchanged ones, against unchanged references.

    The margin is how much more similar a query is to its own taxon than to the average taxon. A
    rotation retains it where the photos have arbitrary orientations, and lowers it where they are
    upright, so that training would have to learn an invariance that no query needs.

    Args:
        encode: Computes the pretrained features `(B, D)` of a batch.
        examples: The training photos. Copy 1 has the augmentation to measure.

    Returns:
        The cross-validated margin of the augmented queries, as a fraction of that of the unchanged
        ones. It is 0 if the photos are too few to tell.
    """
    rows = examples.select_rows(_MAX_PHOTOS_PER_TAXON, _MAX_PHOTOS)
    _, labels = np.unique(examples.labels[rows], return_inverse=True)
    unchanged, augmented = (
        l2_normalize(examples.encode_rows(encode, rows, copy_index).numpy(force=True))
        for copy_index in (0, 1)
    )
    folds = np.arange(len(rows)) - np.searchsorted(labels, labels)
    folds[np.bincount(labels)[labels] < 2] = -1
    unchanged_margin = 0.0
    augmented_margin = 0.0
    for fold in range(folds.max() + 1):
        is_query = folds == fold
        starts = np.searchsorted(labels[~is_query], np.arange(labels.max() + 2))
        metric = LDAMetric.fit(unchanged[~is_query], starts, keep_references=False)
        unchanged_margin += _sum_margins(metric, unchanged[is_query], labels[is_query])
        augmented_margin += _sum_margins(metric, augmented[is_query], labels[is_query])
    return augmented_margin / unchanged_margin if unchanged_margin > 0 else 0.0


def _sum_margins(metric: LDAMetric, queries: FloatArray, labels: IndexArray) -> float:
    similarities = metric.score_classes(queries)
    return float((similarities[np.arange(len(labels)), labels] - similarities.mean(1)).sum())
