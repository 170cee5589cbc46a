"""The loss of one stage: on the logits of pairs, on embeddings and labels, or on both."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from datamodules.errors import CongenerError
from retrieval.siamese.twins import Twin, compute_pair_distances

PairTensors = tuple[Tensor, Tensor, Tensor]  # left, right and same, each `(P,)`


class StageLoss(nn.Module):
    """The sum of a pair loss and an optional embedding loss.

    With only `embedding_loss`, that alone trains f, and the logistic loss trains α and b on the
    detached embeddings, because `identify` scores with them.

    Args:
        pair_loss: Takes the pairs' logits `(P,)` and labels `(P,)`, 1 for a positive pair and 0
            for a negative one. By default, binary cross-entropy (Eq. 2).
        embedding_loss: Takes f `(B, D)` and the labels `(B,)` at the sampler's rank, and then the
            output of `miner` if there is one. Losses of pytorch-metric-learning have this form.
        miner: Takes f and the labels. It returns indices (anchors, positives, negatives) or
            (anchors, positives, anchors, negatives). Without `embedding_loss`, they replace the
            sampler's pairs.
    """

    def __init__(
        self,
        pair_loss: nn.Module | None = None,
        embedding_loss: nn.Module | None = None,
        miner: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if pair_loss is not None:
            parameter_names = list(inspect.signature(pair_loss.forward).parameters)
            if parameter_names[:1] == ["embeddings"]:
                raise CongenerError(
                    f"{type(pair_loss).__name__} takes embeddings, but a pair loss receives "
                    "logits: give it as the embedding_loss of a StageLoss in model.losses"
                )
        self.pair_loss = pair_loss
        self.embedding_loss = embedding_loss
        self.miner = miner

    def forward(
        self,
        twin: Twin,
        embeddings: Tensor,
        labels: Tensor,
        pairs: PairTensors,
        parent_labels: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Compute the loss of one batch.

        Args:
            twin: Supplies α and b.
            embeddings: Its f `(B, D)`, in float32.
            labels: The taxon `(B,)` of each photo, at the sampler's rank.
            pairs: The sampler's pairs.
            parent_labels: The taxon `(B,)` at the next higher rank, or -1. It is for subclasses.

        Returns:
            The scalars to log, by name. `loss` is minimized.
        """
        mined = () if self.miner is None else (self.miner(embeddings, labels),)
        if self.embedding_loss is None:
            selected_pairs = _convert_to_pairs(mined[0]) if mined else pairs
            return {"loss": self._compute_pair_loss(twin, embeddings, selected_pairs)}
        embedding_loss = self.embedding_loss(embeddings, labels, *mined)
        if self.pair_loss is None:
            embeddings = embeddings.detach()
        pair_loss = self._compute_pair_loss(twin, embeddings, pairs)
        return {
            "loss": embedding_loss + pair_loss,
            "embedding_loss": embedding_loss,
            "pair_loss": pair_loss,
        }

    def _compute_pair_loss(self, twin: Twin, embeddings: Tensor, pairs: PairTensors) -> Tensor:
        left, right, same = pairs
        logits = twin.bias - compute_pair_distances(embeddings * twin.alpha, left, right)
        if not len(logits):
            return logits.sum()  # 0, and unlike a constant it gives DDP every gradient
        loss_function = self.pair_loss or binary_cross_entropy_with_logits
        loss: Tensor = loss_function(logits, same.float())
        return loss


class HardNegativeLoss(StageLoss):
    """The pair loss on all pairs of a batch, with each photo's nearest negatives weighted most.

    Positive and negative pairs each make up half of the loss. The sampler's pairs are not used.

    Args:
        hardness: A photo's negatives are weighted by the softmax of this times their logits. With
            0 they count equally.
        parent_weight: The weight of the same loss at the next higher rank: genus, for a species
            sampler. There a pair of two species of one genus is positive.
        parent_margin: How much farther apart than a positive pair those may be, in logits.
    """

    def __init__(
        self, hardness: float = 1.0, parent_weight: float = 0.0, parent_margin: float = 3.0
    ) -> None:
        super().__init__()
        for name, value in {"hardness": hardness, "parent_weight": parent_weight}.items():
            if not value >= 0:
                raise CongenerError(f"HardNegativeLoss.{name} must be at least 0, got {value}")
        self.hardness = hardness
        self.parent_weight = parent_weight
        self.parent_margin = parent_margin

    def forward(
        self,
        twin: Twin,
        embeddings: Tensor,
        labels: Tensor,
        pairs: PairTensors,
        parent_labels: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Compute the loss of one batch; see `StageLoss`."""
        scaled = embeddings * twin.alpha
        logits = twin.bias - (scaled[:, None] - scaled).abs().sum(2)
        is_same = labels[:, None] == labels
        is_diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        loss = self._compute_weighted_loss(logits, is_same & ~is_diagonal, ~is_same)
        if self.parent_weight and parent_labels is not None:
            is_known = (parent_labels[:, None] >= 0) & (parent_labels >= 0)
            has_same_parent = parent_labels[:, None] == parent_labels
            loss = loss + self.parent_weight * self._compute_weighted_loss(
                logits + self.parent_margin,
                is_positive=is_known & has_same_parent & ~is_same,
                is_negative=is_known & ~has_same_parent,
            )
        return {"loss": loss}

    def _compute_weighted_loss(
        self, logits: Tensor, is_positive: Tensor, is_negative: Tensor
    ) -> Tensor:
        """Return the loss of `logits` `(B, B)`. A type of pair that is absent adds 0."""
        positive_loss = (softplus(-logits) * is_positive).sum() / is_positive.sum().clamp(min=1)
        scores = (self.hardness * logits.detach()).masked_fill(~is_negative, -torch.inf)
        weights = scores.softmax(1).nan_to_num()
        negative_loss = (softplus(logits) * weights).sum() / is_negative.any(1).sum().clamp(min=1)
        loss: Tensor = (positive_loss + negative_loss) / 2
        return loss


def _convert_to_pairs(mined: Sequence[Tensor]) -> PairTensors:
    if len(mined) == 3:
        mined = (mined[0], mined[1], mined[0], mined[2])
    if len(mined) != 4:
        raise CongenerError(f"StageLoss.miner must return 3 or 4 index tensors, got {len(mined)}")
    positive_anchors, positives, negative_anchors, negatives = mined
    same = torch.cat([torch.ones_like(positives), torch.zeros_like(negatives)]).bool()
    return torch.cat([positive_anchors, negative_anchors]), torch.cat([positives, negatives]), same
