"""Every method of computing scatter statistics, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.linalg.scatter import compute_scatter_statistics
from gramfit.linalg.syrk import compute_shifted_cross_product
from gramfit.utils.threads import use_threads


@pytest.mark.parametrize("feature_count", [1, 5, 6, 7, 8, 15, 22, 23, 33, 253, 254, 300])
@pytest.mark.parametrize(("row_count", "target_count"), [(1, 1), (129, 2), (4200, 11)])
@pytest.mark.parametrize("order", "CF")
def test_products_at_the_edges_of_strips_and_blocks(row_count, feature_count, target_count, order):
    rng = np.random.default_rng(0)
    Z = rng.integers(-9, 9, (row_count, feature_count + target_count)) * 1.0
    weights = rng.integers(0, 3, row_count) ** 2.0
    design = DesignMatrix(np.array(Z[:, :feature_count], order=order), Z[:, feature_count:], weights)
    with use_threads(2):
        product = compute_shifted_cross_product(design, Z[0].copy())
    A = np.c_[Z - Z[0], np.ones(row_count)]
    assert (np.triu(product) == np.triu(A.T * weights @ A)).all()


def make_problem(kind, rng, row_count=6000):
    X = rng.normal(size=(row_count, 24)) * (rng.random((row_count, 24)) < 0.05)
    noise = rng.normal(size=row_count)
    if kind == "collinear columns":
        X[:, 1] = X[:, 5] - X[:, 7] * (1 + 1e-8 * rng.normal(size=row_count))
        X[:, 2] = X[:, 1] + 1e-4 * X[:, 2]
    elif kind == "all collinear":
        X = X[:, :1] + 1e-6 * X
    elif kind == "offset":
        X[:, 3] = 1e9 + rng.normal(size=row_count)
    elif kind == "tiny column":
        X[:, 3] = 1e-170 * (X[:, 3] + X[:, 4])
    return X, (X[:, 4:] @ rng.normal(size=20) + noise * (1e-9 if kind == "near-exact fit" else 1))[:, None]


@pytest.mark.parametrize(
    "kind", ["well conditioned", "collinear columns", "all collinear", "offset", "tiny column", "near-exact fit"]
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("chunk_size", [6000, 1500, 24])
def test_every_direction_of_the_scatter_is_accurate(kind, container, chunk_size):
    rng = np.random.default_rng(0)
    X, Y = make_problem(kind, rng)
    weights = rng.uniform(0.1, 2, 6000)
    with use_threads(2):
        design = DesignMatrix(container(X), Y, weights)
        first, *rest = (
            compute_scatter_statistics(design.select_rows(slice(start, start + chunk_size))).statistics
            for start in range(0, 6000, chunk_size)
        )
    statistics = sum(rest, first)
    Z = np.c_[X, Y] - np.r_[X[0], Y[0]]
    R = np.linalg.qr(np.sqrt(weights)[:, None] * np.c_[np.ones(6000), Z], mode="r")
    scale = np.abs(R[1:, 1:]).max(axis=0)
    assert_allclose(
        (statistics.origin - np.r_[X[0], Y[0]] + statistics.offset - R[0, 1:] / R[0, 0]) / scale, 0, atol=1e-15
    )
    ratios = linalg.svdvals(linalg.solve_triangular(R[1:, 1:] / scale, (statistics.factor / scale).T, trans=1))
    assert_allclose(ratios, 1, rtol=3e-15 * np.linalg.cond(R[1:, 1:] / scale) + 1e-13)
    assert (statistics.row_count, statistics.total_weight) == (6000, pytest.approx(weights.sum()))


def test_a_short_factor_is_triangularized_before_it_is_saved():
    X = np.random.default_rng(0).normal(size=(4, 9))
    statistics = compute_scatter_statistics(DesignMatrix(X, X[:, :1])).statistics
    factor = statistics.triangularize_factor().factor
    assert not np.tril(factor, -1).any()
    assert_allclose(factor.T @ factor, statistics.factor.T @ statistics.factor)
