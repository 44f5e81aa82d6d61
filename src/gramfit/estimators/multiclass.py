"""Classes and their weights, and the layout of one-vs-one classifiers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from gramfit.backends.base import GroupedCoefficients
from gramfit.utils.jit import jit_nogil
from gramfit.utils.typing import Array, Floats, Indices

MAX_CLASSES = 2000

type ClassWeightLike = Mapping[Any, float] | Literal["balanced"] | None


@dataclass(frozen=True)
class OneVsOneLayout:
    """One binary classifier for each pair of classes, in LIBSVM's layout.

    The pairs are (0, 1), (0, 2), ..., (k − 2, k − 1). Support vectors are grouped by class, and each has k − 1
    coefficients: one against each other class, in order.
    """

    class_count: int

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(self.class_count), 2))

    @property
    def pair_count(self) -> int:
        return self.class_count * (self.class_count - 1) // 2

    @property
    def first_class_sign(self) -> float:
        """The sign of the decision values that favor a pair's first class.

        As in scikit-learn, positive means the second of two classes, but the first of a pair if there are more.
        """
        return -1.0 if self.class_count == 2 else 1.0

    def get_positive_class(self, pair_index: int) -> int:
        first, second = self.pairs[pair_index]
        return first if self.first_class_sign > 0 else second

    @cached_property
    def output_indices(self) -> Indices:
        """Entry [c, r] is the pair that coefficient r of a support vector of class c belongs to."""
        indices = np.zeros((self.class_count, max(self.class_count - 1, 1)), np.intp)
        for pair_index, (first, second) in enumerate(self.pairs):
            indices[first, second - 1] = pair_index
            indices[second, first] = pair_index
        return indices

    def compute_signs(self, class_codes: Indices) -> Floats:
        """Return each sample's label in each pair, ±1, or NaN if its class is not in the pair."""
        first, second = np.array(self.pairs).T
        codes = class_codes[:, None]
        sign = self.first_class_sign
        return np.where(codes == first, sign, np.where(codes == second, -sign, np.nan))

    def create_grouped_coefficients(self, coef: Floats, class_counts: Indices) -> GroupedCoefficients:
        """Return `coef`, of shape (k − 1, n_support_vectors), as `KernelMatrix.compute_product` takes it."""
        group_starts = np.append(0, np.cumsum(class_counts)).astype(np.intp)
        return GroupedCoefficients(np.ascontiguousarray(coef), group_starts, self.output_indices, self.pair_count)

    def compute_class_scores(self, values: Floats, *, break_ties: bool) -> Floats:
        """Return the votes, (n_classes, n_samples), from values (n_pairs, n_samples) that favor the first class.

        To break ties, each class's sum of decision values is mapped into (−1/3, 1/3) and added.
        """
        votes = np.zeros((self.class_count, values.shape[1]))
        confidences = np.zeros(votes.shape)
        _count_votes(values, votes, confidences)
        return votes + confidences / (3 * (np.abs(confidences) + 1)) if break_ties else votes


@jit_nogil
def _count_votes(values: Floats, votes: Floats, confidences: Floats) -> None:
    pair_index = 0
    for first in range(len(votes)):
        for second in range(first + 1, len(votes)):
            for i in range(values.shape[1]):
                votes[first if values[pair_index, i] > 0 else second, i] += 1
                confidences[first, i] += values[pair_index, i]
                confidences[second, i] -= values[pair_index, i]
            pair_index += 1


def compute_class_weights(class_weight: ClassWeightLike, classes: Array, class_totals: Floats) -> Floats:
    """Return the multiplier of C for each class. `class_totals` holds the sum of each class's sample weights."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str):
        return class_totals.sum() / np.count_nonzero(class_totals) / np.where(class_totals > 0, class_totals, np.inf)
    factors = compute_class_weight(dict(class_weight), classes=classes, y=classes)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must contain finite numbers >= 0. Got {class_weight!r}.")
    return factors


class WeightedClasses(NamedTuple):
    """The classes that have a positive weight."""

    classes: Array
    class_weight: Floats
    class_codes: Indices  # the index into `classes` of each sample, or -1 if its class was dropped


def select_classes(
    classes: Array, class_codes: Indices, weights: Floats, class_weight: ClassWeightLike
) -> WeightedClasses:
    """Drop the classes of zero weight, and check the number of those that remain."""
    class_totals = np.bincount(class_codes, weights, len(classes))
    factors = compute_class_weights(class_weight, classes, class_totals)
    is_present = class_totals * factors > 0
    selected_classes = classes[is_present]
    if len(selected_classes) < 2:
        qualifier = "" if is_present.all() else " with a weight above zero"
        raise ValueError(
            f"The number of classes has to be greater than one; got {len(selected_classes)} class{qualifier}: "
            f"{selected_classes.tolist()}. Add samples of another class."
        )
    if len(selected_classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(selected_classes)} classes, and the limit is {MAX_CLASSES}, because each pair needs a binary "
            "classifier. If y is a regression target, use SVR."
        )
    if not is_present.all():
        class_codes = np.where(is_present, is_present.cumsum() - 1, -1)[class_codes]
    return WeightedClasses(selected_classes, factors[is_present], class_codes)
