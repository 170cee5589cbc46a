"""Sampling of positive (same taxon) and negative pairs of photos, one batch at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import CongenerError
from datamodules.records import RANKS, Lineage, Rank

RowIndices: TypeAlias = NDArray[np.int64]


class Pairs(NamedTuple):
    """One batch of P pairs among B photos. A photo that is in many pairs is listed once.

    Attributes:
        rows: The dataset rows `(B,)` of the photos.
        left: The index `(P,)` into `rows` of each pair's first photo.
        right: The index `(P,)` into `rows` of each pair's second photo.
        same: Whether each pair `(P,)` is positive.
    """

    rows: RowIndices
    left: RowIndices
    right: RowIndices
    same: NDArray[np.bool_]


class PairSampler:
    """Samples a few taxa, a few photos of each, and then pairs among those photos.

    Args:
        rank: Two photos are a positive pair when they share the taxon of this rank.
        pairs: The number of pairs in one epoch, over all processes.
        positive_share: The fraction of the pairs that are positive.
        taxa: The number of taxa in one batch.
        photos: The maximum number of photos of one taxon in one batch.
        relatives: The fraction of negative pairs that are hard negatives: taxa with one parent,
            such as two species of one genus. It applies where the labels name such taxa.
    """

    def __init__(
        self,
        rank: Rank = "species",
        pairs: int = 60_000,
        positive_share: float = 1 / 6,
        taxa: int = 16,
        photos: int = 4,
        relatives: float = 0.0,
    ) -> None:
        for name, value in {"pairs": pairs, "taxa": taxa, "photos": photos}.items():
            if value < 2:
                raise CongenerError(f"PairSampler.{name} must be at least 2, got {value}")
        if not 0 < positive_share < 1:
            raise CongenerError(
                "PairSampler.positive_share must be between 0 and 1 exclusive, "
                f"got {positive_share}"
            )
        if not 0 <= relatives <= 1:
            raise CongenerError(
                f"PairSampler.relatives must be between 0 and 1 inclusive, got {relatives}"
            )
        self.rank = rank
        self.pairs = pairs
        self.positive_share = positive_share
        self.taxa = taxa
        self.photos = photos
        self.relatives = relatives

    def prepare(self, lineages: Mapping[int, Lineage]) -> None:
        """Index the training photos by taxon. Call this before `draw`.

        Args:
            lineages: The lineage of each training photo, by dataset row. A photo with no taxon of
                this sampler's rank is never drawn.

        Raises:
            CongenerError: There are fewer than two taxa.
        """
        rows_by_name: dict[str, list[int]] = defaultdict(list)
        for row, lineage in lineages.items():
            if name := lineage.get_taxon(self.rank):
                rows_by_name[name].append(row)
        if len(rows_by_name) < 2:
            raise CongenerError(
                f"the training photos have {len(rows_by_name)} distinct {self.rank} names and "
                f"pairs need 2: add photos of another {self.rank}, or set another PairSampler.rank"
            )
        self._rows_by_taxon = [np.array(rows) for rows in rows_by_name.values()]
        self._multi_photo_taxa = np.flatnonzero([len(rows) > 1 for rows in self._rows_by_taxon])

        # The parent is the nearest named ancestor. A taxon that has none is its own parent.
        parent_rank_index = RANKS.index(self.rank) + 1
        parent_names = []
        for name, rows in rows_by_name.items():
            ancestors = lineages[rows[0]][parent_rank_index:]
            parent_names.append(next(filter(None, ancestors), name))
        _, self._parent_by_taxon = np.unique(parent_names, return_inverse=True)
        sorted_taxa = np.argsort(self._parent_by_taxon, kind="stable")
        parent_ends = np.bincount(self._parent_by_taxon).cumsum()
        self._taxa_by_parent = np.split(sorted_taxa, parent_ends[:-1])

    def count_batch_photos(self) -> int:
        """Return the maximum number of photos in one batch. Call `prepare` first."""
        return min(self.taxa, len(self._rows_by_taxon)) * self.photos

    def draw(self, count: int, rng: np.random.Generator) -> Pairs:
        """Sample one batch.

        Args:
            count: The number of pairs, at least 2.
            rng: The only source of randomness.

        Returns:
            The pairs. One is repeated only when the batch has no unused pair of its type.
        """
        taxa = self._draw_taxa(rng)
        taxon_rows = [self._draw_photos(taxon, rng) for taxon in taxa]
        labels = np.repeat(taxa, [len(rows) for rows in taxon_rows])
        parents = self._parent_by_taxon[labels]

        # The candidates are all pairs among the drawn photos.
        left, right = np.triu_indices(len(labels), 1)
        is_positive = labels[left] == labels[right]
        is_hard_negative = ~is_positive & (parents[left] == parents[right])
        is_unrelated = ~is_positive & ~is_hard_negative

        positive_count = min(max(round(count * self.positive_share), 1), count - 1)
        negative_count = count - positive_count
        hard_count = round(negative_count * self.relatives) if is_hard_negative.any() else 0
        is_other_negative = is_unrelated if hard_count and is_unrelated.any() else ~is_positive
        selected = np.concatenate(
            [
                _sample_indices(is_positive, positive_count, rng),
                _sample_indices(is_hard_negative, hard_count, rng),
                _sample_indices(is_other_negative, negative_count - hard_count, rng),
            ]
        )

        used_photos, pair_indices = np.unique(
            [left[selected], right[selected]], return_inverse=True
        )
        return Pairs(
            rows=np.concatenate(taxon_rows)[used_photos],
            left=pair_indices[0],
            right=pair_indices[1],
            same=is_positive[selected],
        )

    def _draw_taxa(self, rng: np.random.Generator) -> list[int]:
        taxon_count = len(self._rows_by_taxon)
        taxa = []
        if self._multi_photo_taxa.size:  # guarantees a positive pair
            taxa.append(int(rng.choice(self._multi_photo_taxa)))
        for taxon in rng.choice(taxon_count, min(self.taxa, taxon_count), replace=False):
            taxa.append(int(taxon))
            siblings = self._taxa_by_parent[self._parent_by_taxon[taxon]]
            if self.relatives and len(siblings) > 1:
                taxa.append(int(rng.choice(siblings[siblings != taxon])))
        distinct_taxa = list(dict.fromkeys(taxa))
        return distinct_taxa[: self.taxa]

    def _draw_photos(self, taxon: int, rng: np.random.Generator) -> RowIndices:
        rows = self._rows_by_taxon[taxon]
        if not self._multi_photo_taxa.size:
            return np.repeat(rows, 2)  # the only positives are two augmentations of one photo
        return rng.choice(rows, min(self.photos, len(rows)), replace=False)


def _sample_indices(mask: NDArray[np.bool_], count: int, rng: np.random.Generator) -> RowIndices:
    """Return `count` shuffled indices at which `mask` is true, cycling if there are too few."""
    return np.resize(rng.permutation(np.flatnonzero(mask)), count)
