"""Validation metrics of a model in training, computed with the classifier of a collection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics.functional.classification import binary_auroc, multiclass_accuracy

from datamodules.pair_module import PairDataModule
from lightning_modules.fusions import Fusion
from retrieval.arrays import LEARNED_SUFFIX, ArrayDict, Embeddings, FloatArray, IndexArray
from retrieval.classification.classes import ClassIndex
from retrieval.classification.classifier import Classifier
from retrieval.classification.cross_validation import cross_validate
from retrieval.classification.decision import DEFAULT_TARGET_PRECISION
from retrieval.config.recipe import Recipe
from retrieval.siamese.twins import compute_pair_distances

_MAX_PAIRS_PER_PHOTO = 16  # positive pairs for each validation photo, and as many negative ones


class Confusion(NamedTuple):
    """A misclassified validation photo.

    Attributes:
        row: Its index in the data module's records.
        predicted_row: The index of a photo of the predicted species.
        score: The probability of that species.
    """

    row: int
    predicted_row: int
    score: float


class _Pairs(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor
    is_positive: torch.Tensor


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation run.

    Attributes:
        metrics: `top1` and `STAGE/auroc`, where the validation photos allow them.
        distances: Pair distances, as `STAGE/positive` and `STAGE/negative`.
        confusions: The misclassified photos, most confident first.
        has_thresholds: Whether a collection of these photos would give any answer but `unknown`.
    """

    metrics: dict[str, float]
    distances: dict[str, FloatArray] = field(default_factory=dict)
    confusions: Sequence[Confusion] = ()
    has_thresholds: bool = False

    @property
    def selection_score(self) -> tuple[float, float]:
        """The key that ranks models: top-1 accuracy, with the mean of all metrics to break ties."""
        return self.metrics.get("top1", 0), fmean(self.metrics.values() or [0])


def compute_validation_result(
    data: PairDataModule,
    recipe: Recipe,
    fusion: Fusion,
    embeddings_by_row: Mapping[int, ArrayDict],
    is_held_out: NDArray[np.bool_],
) -> ValidationResult:
    """Compute each stage's pair AUROC and the cross-validated top-1 accuracy.

    Args:
        data: Supplies the records, the validation split and its groups.
        recipe: The model's recipe.
        fusion: May replace the fitted fusion rule.
        embeddings_by_row: The vectors `(D,)` by key, for the validation photos and their
            references, by record index.
        is_held_out: Whether each record `(N,)` is a validation photo, or in `test` a test photo.

    Returns:
        The metrics. `top1` is 0 if training has diverged.
    """
    records = data.inputs.records
    rows = np.array(sorted(embeddings_by_row, key=lambda row: (records[row].lineage.sort_key, row)))
    embeddings = Embeddings.stack([embeddings_by_row[row] for row in rows])
    # A collection stores float16, so it could not hold larger values, or NaN.
    if not all((abs(values) < np.finfo(np.float16).max).all() for values in embeddings.values()):
        return ValidationResult({"top1": 0})
    lineages = [records[row].lineage for row in rows]
    is_validation = is_held_out[rows]
    groups = data.groups[rows]

    metrics = {}
    distances = {}
    for name, sampler in data.samplers.items():
        values = embeddings[name + LEARNED_SUFFIX]
        taxa = np.array([lineage.get_taxon(sampler.rank) or "" for lineage in lineages])
        left, right, is_positive = _sample_pairs(taxa, is_validation, groups)
        if is_positive.any() and not is_positive.all():
            pair_distances = compute_pair_distances(torch.from_numpy(values), left, right)
            pair_scores = 1 - pair_distances / (pair_distances.max() + 1)
            metrics[f"{name}/auroc"] = binary_auroc(pair_scores, is_positive).item()
            distances[f"{name}/positive"] = pair_distances[is_positive].numpy()
            distances[f"{name}/negative"] = pair_distances[~is_positive].numpy()

    classes = ClassIndex.from_lineages(lineages)
    group_ids = _renumber_groups_within_classes(groups, classes)
    held_out = cross_validate(recipe, classes, embeddings, group_ids, ~is_validation)
    if held_out is None:
        return ValidationResult(metrics, distances)
    classifier = Classifier.fit(
        recipe,
        lineages,
        embeddings,
        rows=np.arange(len(rows)),
        in_training_set=~is_validation,
        observations=[str(group) for group in groups],
    )
    scores = held_out.fuse_scores(fusion.rule(classifier.fusion), np.ones(len(classes.lineages)))
    probabilities = scores.probabilities
    predicted = probabilities.argmax(1)
    labels = classes.labels[held_out.rows]
    top1 = multiclass_accuracy(
        torch.tensor(predicted), torch.tensor(labels), len(classes.lineages), average="micro"
    )
    confusions = [
        Confusion(
            row=rows[held_out.rows[index]],
            predicted_row=rows[classes.starts[predicted[index]]],
            score=float(probabilities[index].max()),
        )
        for index in np.argsort(-probabilities.max(1))
        if predicted[index] != labels[index]
    ]
    thresholds = classifier.abstention.compute_thresholds(DEFAULT_TARGET_PRECISION)
    has_thresholds = classifier.abstention.is_calibrated and bool(np.isfinite(thresholds).any())
    return ValidationResult({"top1": top1.item(), **metrics}, distances, confusions, has_thresholds)


def _renumber_groups_within_classes(groups: IndexArray, classes: ClassIndex) -> IndexArray:
    """Return group ids `(N,)` that count from 0 in each class, as `cross_validate` requires."""
    groups_by_class = np.split(groups, classes.starts[1:-1])
    return np.concatenate([np.unique(ids, return_inverse=True)[1] for ids in groups_by_class])


def _sample_pairs(
    taxa: NDArray[np.str_], is_validation: NDArray[np.bool_], groups: IndexArray
) -> _Pairs:
    """Pair each validation photo with photos of other groups. The seed is fixed."""
    rng = np.random.default_rng(0)
    has_taxon = taxa != ""
    _, taxon_ids = np.unique(taxa, return_inverse=True)
    pairs = []
    for left in np.flatnonzero(is_validation & has_taxon):
        is_eligible = has_taxon & (groups != groups[left])
        is_same_taxon = taxon_ids == taxon_ids[left]
        for is_positive in (True, False):
            partners = np.flatnonzero(is_eligible & (is_same_taxon == is_positive))
            for right in rng.permutation(partners)[:_MAX_PAIRS_PER_PHOTO]:
                pairs.append((left, right, is_positive))
    table = torch.from_numpy(np.array(pairs, np.int64).reshape(-1, 3))
    return _Pairs(left=table[:, 0], right=table[:, 1], is_positive=table[:, 2].bool())
