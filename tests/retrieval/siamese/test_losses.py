import math
from types import SimpleNamespace

import pytest
import torch

from retrieval.siamese.losses import HardNegativeLoss

TWIN = SimpleNamespace(alpha=torch.tensor([1.0]), bias=torch.tensor(2.0))
# The logits are 1 for photos 0 and 1, −1 for 0 and 2, and 0 for 1 and 2.
EMBEDDINGS = torch.tensor([[0.0], [1.0], [3.0]])


def compute_softplus(value):
    return math.log(1 + math.exp(value))


def compute_loss(labels, parent_labels=None, **settings):
    parents = None if parent_labels is None else torch.tensor(parent_labels)
    terms = HardNegativeLoss(**settings)(TWIN, EMBEDDINGS, torch.tensor(labels), None, parents)
    return terms["loss"].item()


@pytest.mark.parametrize(("hardness", "nearest_weight"), [(0, 0.5), (1, 1 / (1 + math.exp(-1)))])
def test_nearest_negative_has_the_softmax_weight(hardness, nearest_weight):
    far_loss = compute_softplus(-1)
    near_loss = compute_softplus(0)
    third_photo_loss = nearest_weight * near_loss + (1 - nearest_weight) * far_loss
    expected = (compute_softplus(-1) + (far_loss + near_loss + third_photo_loss) / 3) / 2
    assert compute_loss([0, 0, 1], hardness=hardness) == pytest.approx(expected)


def test_batch_without_negatives_has_only_the_positive_loss():
    expected = (compute_softplus(-1) + compute_softplus(1) + compute_softplus(0)) / 3 / 2
    assert compute_loss([0, 0, 0]) == pytest.approx(expected)


def test_parent_term_joins_congeners_and_ignores_unknown_genera():
    with_genus = compute_loss([0, 1, 2], [5, 5, -1], parent_weight=0.5)
    assert with_genus - compute_loss([0, 1, 2]) == pytest.approx(
        0.5 * compute_softplus(-4) / 2, abs=1e-6
    )
