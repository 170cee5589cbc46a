"""Score a query's embeddings against every class, with one metric for each embedding group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datamodules.records import RANKS
from retrieval.arrays import (
    COVARIANCE_SUFFIX,
    INNER_SUFFIX,
    LEARNED_SUFFIX,
    ArrayDict,
    Embeddings,
    FloatArray,
    IndexArray,
    get_view_name,
    l2_normalize,
    sigmoid,
)
from retrieval.classification.classes import ClassIndex, compute_starts
from retrieval.classification.fusion import compute_genus_votes
from retrieval.classification.similarity import (
    L1Metric,
    LDAMetric,
    SimilarityMetric,
    compute_class_means,
)
from retrieval.config.recipe import Recipe, ViewConfig

_METRIC_TYPES: dict[str, type[LDAMetric | L1Metric]] = {"discriminant": LDAMetric, "l1": L1Metric}


class _Voters(NamedTuple):
    """The references that may vote for their genus."""

    rows: IndexArray
    genera: IndexArray  # the genus id of each voter
    class_genera: IndexArray  # the genus id of each class


@dataclass(frozen=True)
class ClassScorer:
    """The fitted similarity metrics of a set of references.

    Attributes:
        recipe: Chooses each view's metric and cascade stage.
        classes: The classes of the references.
        metrics: The metric of each embedding group; see `group_embeddings`.
        centroids: The unit class means `(S, D)` of the first view, without whitening.
    """

    recipe: Recipe
    classes: ClassIndex
    metrics: dict[str, SimilarityMetric]
    centroids: FloatArray

    @classmethod
    def fit(
        cls,
        recipe: Recipe,
        classes: ClassIndex,
        embeddings: Embeddings,
        *,
        keep_references: bool = True,
    ) -> ClassScorer:
        """Fit a metric for each embedding group.

        Args:
            recipe: The views and their metrics.
            classes: The classes of the references.
            embeddings: The references `(N, D)`, sorted by class.
            keep_references: Whether to support `compute_reference_similarity`. False is faster.

        Returns:
            The fitted scorer.
        """
        groups = group_embeddings(recipe, embeddings)
        reference_groups = _list_reference_groups(recipe, list(groups), keep_references)
        metrics = {}
        for name, vectors in groups.items():
            view = recipe.views[get_view_name(name)]
            metrics[name] = _fit_metric(view, vectors, classes.starts, name in reference_groups)
        return cls(recipe, classes, metrics, _compute_centroids(recipe, classes, embeddings))

    def with_references(self, classes: ClassIndex, embeddings: Embeddings) -> ClassScorer:
        """Replace the references without refitting the metrics.

        Args:
            classes: The classes of the new references.
            embeddings: The new references `(N, D)`, sorted by class.

        Returns:
            A scorer of those classes only.
        """
        reference_groups = _list_reference_groups(
            self.recipe, list(self.metrics), supports_nearest=True
        )
        metrics = {}
        for name, vectors in group_embeddings(self.recipe, embeddings).items():
            metrics[name] = self.metrics[name].with_references(
                vectors, classes.starts, keep_references=name in reference_groups
            )
        centroids = _compute_centroids(self.recipe, classes, embeddings)
        return ClassScorer(self.recipe, classes, metrics, centroids)

    def concatenate(self, others: Sequence[ClassScorer]) -> ClassScorer:
        """Append the classes of other scorers.

        Args:
            others: Results of this scorer's `with_references`.

        Returns:
            A scorer of this one's classes, then theirs.
        """
        scorers = [self, *others]
        lineages = tuple(lineage for scorer in scorers for lineage in scorer.classes.lineages)
        class_sizes = np.concatenate([np.diff(scorer.classes.starts) for scorer in scorers])
        return ClassScorer(
            recipe=self.recipe,
            classes=ClassIndex(lineages, compute_starts(class_sizes)),
            metrics={
                name: metric.concatenate([other.metrics[name] for other in others])
                for name, metric in self.metrics.items()
            },
            centroids=np.concatenate([scorer.centroids for scorer in scorers]),
        )

    def select_classes(self, class_indices: IndexArray) -> ClassScorer:
        """Select and reorder classes.

        Args:
            class_indices: The classes to keep, in their new order.

        Returns:
            A scorer with the same fitted metrics.
        """
        rows = np.concatenate(self.classes.get_row_ranges(class_indices))
        lineages = tuple(self.classes.lineages[index] for index in class_indices)
        class_sizes = np.diff(self.classes.starts)[class_indices]
        return ClassScorer(
            recipe=self.recipe,
            classes=ClassIndex(lineages, compute_starts(class_sizes)),
            metrics={
                name: metric.select_classes(class_indices, rows)
                for name, metric in self.metrics.items()
            },
            centroids=self.centroids[class_indices],
        )

    def list_groups(self, *, stage_two: bool) -> list[str]:
        """Return the embedding groups of cascade stage one, or of stage two if `stage_two`."""
        views = self.recipe.list_stage_views(stage_two)
        return [name for name in self.metrics if get_view_name(name) in views]

    def compute_similarities(
        self, embeddings: Embeddings, *, stage_two: bool = False
    ) -> FloatArray:
        """Score queries against every class, in each embedding group of one cascade stage.

        Args:
            embeddings: The queries `(Q, D)`, for at least that stage's views. A stage-two view
                that it lacks has the similarity 0.
            stage_two: Whether to score stage two's groups instead of stage one's.

        Returns:
            Similarities `(Q, S, G)`. For the genus vote G is 2: w/T and s of the paper's Eq. 3.
        """
        groups = group_embeddings(self.recipe, embeddings)
        names = self.list_groups(stage_two=stage_two)
        if stage_two:
            query_count = len(next(iter(groups.values())))
            similarities = np.zeros((query_count, len(self.centroids), len(names)), np.float32)
            for index, name in enumerate(names):
                if name in groups:
                    similarities[..., index] = self.metrics[name].score_classes(groups[name])
            return similarities
        if self.recipe.fusion == "vote":
            coarse_view = get_view_name(names[0])
            fine_view = get_view_name(names[-1])
            votes = compute_genus_votes(
                similarities=self.metrics[coarse_view].score_references(groups[coarse_view]),
                voter_rows=self._voters.rows,
                voter_genera=self._voters.genera,
                class_genera=self._voters.class_genera,
                k=self.recipe.k,
            )
            species_scores = sigmoid(self.metrics[fine_view].score_classes(groups[fine_view]))
            return np.stack([votes, species_scores], -1)
        return np.stack([self.metrics[name].score_classes(groups[name]) for name in names], -1)

    def compute_cosine_similarity(self, embeddings: Embeddings) -> FloatArray:
        """Compute the plain cosine of the first view with each class centroid.

        Unlike a whitened cosine, it detects out-of-distribution photos, such as a bird among moths.

        Args:
            embeddings: The queries `(Q, D)`.

        Returns:
            Cosines `(Q, S)`.
        """
        return l2_normalize(embeddings[_get_first_view(self.recipe)]) @ self.centroids.T

    def compute_reference_similarity(self, embeddings: Embeddings, rows: IndexArray) -> FloatArray:
        """Score queries against single references, in the first view.

        Args:
            embeddings: The queries `(Q, D)`.
            rows: Reference rows `(M,)`.

        Returns:
            Similarities `(Q, M)`.
        """
        name = _get_nearest_neighbor_group(self.recipe, list(self.metrics))
        queries = group_embeddings(self.recipe, embeddings)[name]
        return self.metrics[name].score_references(queries, rows)

    def to_arrays(self) -> ArrayDict:
        """Serialize everything but the recipe and the classes."""
        arrays: ArrayDict = {"centroids": self.centroids, "groups": np.array(list(self.metrics))}
        for index, (name, metric) in enumerate(self.metrics.items()):
            for field in fields(_get_metric_type(self.recipe, name)):
                arrays[f"{index}-{field.name}"] = getattr(metric, field.name)
        return arrays

    @classmethod
    def from_arrays(cls, recipe: Recipe, classes: ClassIndex, arrays: ArrayDict) -> ClassScorer:
        """Restore a serialized scorer.

        Args:
            recipe: The recipe that it was fitted with.
            classes: Its classes.
            arrays: The result of `to_arrays`.

        Returns:
            The scorer.
        """
        metrics: dict[str, SimilarityMetric] = {}
        for index, name in enumerate(arrays["groups"].tolist()):
            metric_type = _get_metric_type(recipe, name)
            state = {field.name: arrays[f"{index}-{field.name}"] for field in fields(metric_type)}
            metrics[name] = metric_type(**state)
        return cls(recipe, classes, metrics, arrays["centroids"])

    @cached_property
    def _voters(self) -> _Voters:
        class_genera = self.classes.taxa[RANKS.index("genus")]
        # A class without a genus is its own genus.
        class_genera = np.where(class_genera < 0, np.arange(len(class_genera)), class_genera)
        labels = self.classes.labels
        # A genus with a limited number of voters takes them from its species round-robin.
        index_in_class = np.arange(len(labels)) - self.classes.starts[labels]
        order = np.lexsort((index_in_class, class_genera[labels]))
        genera = class_genera[labels][order]
        index_in_genus = np.arange(len(order)) - np.searchsorted(genera, genera)
        is_voter = index_in_genus < (self.recipe.voters or len(order))
        return _Voters(order[is_voter], genera[is_voter], class_genera)


def group_embeddings(recipe: Recipe, embeddings: Embeddings) -> dict[str, FloatArray]:
    """Build the vectors that the metrics compare.

    A view's embedding is one group. An LDA view also has a group for its covariance, and one for
    that embedding concatenated with its intermediate layers.

    Args:
        recipe: The views and their metrics.
        embeddings: Embeddings `(N, D)`. Views that are absent from it are skipped.

    Returns:
        Vectors `(N, D)` by group name: `VIEW`, `VIEW.covariance` or `VIEW.inner`.
    """
    groups = {}
    for name, view in recipe.views.items():
        is_lda = view.metric == "discriminant"
        if not is_lda and name + LEARNED_SUFFIX in embeddings:
            groups[name] = embeddings[name + LEARNED_SUFFIX]
        elif name in embeddings:
            groups[name] = l2_normalize(embeddings[name]) if is_lda else embeddings[name]
        covariance_name = name + COVARIANCE_SUFFIX
        if is_lda and covariance_name in embeddings:
            groups[covariance_name] = l2_normalize(embeddings[covariance_name])
        inner_name = name + INNER_SUFFIX
        if is_lda and inner_name in embeddings:
            groups[inner_name] = np.hstack([groups[name], embeddings[inner_name]])
    return groups


def _fit_metric(
    view: ViewConfig, vectors: FloatArray, starts: IndexArray, keep_references: bool
) -> SimilarityMetric:
    if view.metric == "l1" and view.bias is not None:  # trained: α is part of the embeddings
        return L1Metric(vectors, starts, np.array([view.bias, 1.0]))
    return _METRIC_TYPES[view.metric].fit(vectors, starts, keep_references=keep_references)


def _get_metric_type(recipe: Recipe, group: str) -> type[LDAMetric | L1Metric]:
    return _METRIC_TYPES[recipe.views[get_view_name(group)].metric]


def _get_first_view(recipe: Recipe) -> str:
    return next(iter(recipe.views))


def _get_nearest_neighbor_group(recipe: Recipe, groups: Sequence[str]) -> str:
    """Return the group that ranks a class's references: the first view's widest."""
    return [name for name in groups if get_view_name(name) == _get_first_view(recipe)][-1]


def _list_reference_groups(
    recipe: Recipe, groups: Sequence[str], supports_nearest: bool
) -> Sequence[str]:
    """Return the groups in which a query is ever compared with single references."""
    if recipe.fusion == "vote":
        return groups
    return [_get_nearest_neighbor_group(recipe, groups)] if supports_nearest else []


def _compute_centroids(recipe: Recipe, classes: ClassIndex, embeddings: Embeddings) -> FloatArray:
    unit_vectors = l2_normalize(embeddings[_get_first_view(recipe)])
    return l2_normalize(compute_class_means(unit_vectors, classes.starts))
