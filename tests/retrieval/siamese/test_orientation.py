import numpy as np
import pytest
import torch

from retrieval.siamese.orientation import measure_retained_margin
from retrieval.siamese.twins import TrainingExamples


def measure_margin(labels, augment):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(20, 64, generator=generator)[labels]
    features += 0.3 * torch.randn(features.shape, generator=generator)

    def load_inputs(rows, copy_index):
        return augment(features[rows]) if copy_index else features[rows]

    return measure_retained_margin(lambda batch: batch, TrainingExamples(labels, 2, load_inputs))


def test_margin_is_retained_only_if_the_features_are_invariant():
    labels = np.repeat(np.arange(20), 6)
    assert measure_margin(labels, lambda batch: batch) == pytest.approx(1)
    assert abs(measure_margin(labels, lambda batch: batch.roll(1, 1))) < 0.15


def test_single_photos_cannot_show_invariance():
    assert measure_margin(np.arange(20), lambda batch: batch) == 0
