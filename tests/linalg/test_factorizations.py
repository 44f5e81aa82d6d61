"""The LAPACK wrappers, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gramfit.linalg.lapack import (
    add_cross_product,
    compute_principal_axes,
    estimate_inverse_norm,
    factorize_cholesky_with_jitter,
    factorize_pivoted_cholesky,
    invert_lower_triangular_in_place,
)
from gramfit.utils.threads import use_threads


def make_matrix(row_count, column_count):
    return np.random.default_rng(0).normal(size=(row_count, column_count))


@pytest.mark.parametrize("lower", [True, False])
def test_pivoted_cholesky_finds_the_rank_and_leaves_its_input_unchanged(lower):
    A = make_matrix(9, 4)
    K = np.asfortranarray(A @ A.T)
    result = factorize_pivoted_cholesky(K, 1e-10, lower=lower)
    assert_array_equal(K, A @ A.T)
    assert result.rank == 4
    assert sorted(result.permutation) == list(range(9))
    L = np.tril(result.leading_block if lower else result.leading_block.T)
    assert_allclose(L @ L.T, K[np.ix_(result.pivots, result.pivots)], atol=1e-13)


def test_pivoted_cholesky_overwrites_a_submatrix_in_place():
    buffer = np.full((5, 3), 7.0, order="F")
    buffer[:3] = np.diag([1.0, 9.0, 4.0])
    result = factorize_pivoted_cholesky(buffer[:3], 0.0, overwrite=True)
    assert result.pivots.tolist() == [1, 2, 0]
    assert buffer.diagonal().tolist() == [3.0, 2.0, 1.0]
    assert (buffer[3:] == 7).all()


def test_cholesky_adds_jitter_only_if_necessary():
    assert_array_equal(factorize_cholesky_with_jitter(np.eye(2), 3.0, np.array([1.0, 6.0])), np.diag([2.0, 3.0]))
    L = np.tril(factorize_cholesky_with_jitter(np.ones((3, 3)), 1.0, np.zeros(3)))
    assert (L.diagonal() > 0).all()
    assert_allclose(L @ L.T, np.ones((3, 3)), atol=1e-12)
    with pytest.raises(np.linalg.LinAlgError):
        factorize_cholesky_with_jitter(np.array([[1.0, 1e3], [1e3, 1.0]]), 1.0, np.zeros(2))


@pytest.mark.parametrize("size", [1, 2, 7])
def test_triangular_inverse_ignores_and_clears_the_upper_triangle(size):
    A = np.asfortranarray(make_matrix(size, size) + 5 * np.eye(size))
    expected = np.linalg.inv(np.tril(A))
    with use_threads(2):
        invert_lower_triangular_in_place(A)
    assert_allclose(A, expected, atol=1e-15)


@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (100, 600)])
def test_cross_product_is_added_to_the_lower_triangle(shape):
    Z = make_matrix(*shape)
    total = np.ones((shape[1], shape[1]), order="F")
    with use_threads(3):
        add_cross_product(Z, total, -1.0)
    assert_allclose(total, 1 - np.tril(Z.T @ Z), atol=1e-12)


def test_principal_axes_make_the_columns_orthogonal():
    A = make_matrix(5000, 4) @ make_matrix(4, 4)
    rotated = A @ compute_principal_axes(A)
    assert_allclose(rotated.T @ rotated, np.diag(np.linalg.svdvals(A) ** 2), atol=1e-9)


def test_an_inverse_that_overflows_has_an_infinite_norm():
    assert estimate_inverse_norm(np.eye(12) * 1e-10 + np.eye(12, k=1)) == np.inf
    assert estimate_inverse_norm(np.diag([1, 1, 1e-3])) == pytest.approx(1e3)
