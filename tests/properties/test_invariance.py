"""Changes to the input that must not change the model."""

import numpy as np
import pandas as pd
from properties.cases import assert_outputs_close, clone_with_parameters, compute_outputs, parametrize_cases
from scipy import sparse
from sklearn.model_selection import KFold

import gramfit


def get_tolerance(model):
    """Return how closely two solves of one problem agree.

    A search's estimator has the default `tol`. A Nyström SVM's `tol` bounds the objective, whose square root bounds f.
    """
    return 3e-3 if type(model).__name__.startswith(("Auto", "NystroemSV")) else 1e-5


@parametrize_cases()
def test_row_order(case):
    order = np.random.default_rng(0).permutation(len(case.y))
    shuffled = case.fit(case.X[order], case.y[order], case.weights[order])
    assert_outputs_close(
        compute_outputs(shuffled, case.X_test), compute_outputs(case.fit(weights=case.weights), case.X_test), 1e-10
    )


@parametrize_cases()
def test_weights_are_repeated_rows(case):
    repeated = case.fit(case.X.repeat(case.weights, axis=0), case.y.repeat(case.weights))
    assert_outputs_close(
        compute_outputs(repeated, case.X_test), compute_outputs(case.fit(weights=case.weights), case.X_test), 1e-10
    )


def is_shift_invariant(case):
    kernel = getattr(case.model, "kernel", "linear")
    return kernel != "poly" and not (kernel == "linear" and isinstance(case.model, gramfit.OneClassSVM))


@parametrize_cases(seeds=range(4), condition=is_shift_invariant)
def test_shift(case):
    # Folds and landmarks depend on hashes of the rows' values, so they are fixed here.
    fixed_parameters = {"cv": list(KFold(3).split(case.X)), "n_components": len(case.X)}
    case = case._replace(model=clone_with_parameters(case.model, fixed_parameters))
    # One shift for all columns, as gamma="scale" takes the variance of all values together.
    shifted = case.fit(case.X + 2.0**20)
    assert_outputs_close(
        compute_outputs(shifted, case.X_test + 2.0**20),
        compute_outputs(case.fit(), case.X_test),
        get_tolerance(case.model),
    )


@parametrize_cases()
def test_sparse_rows(case):
    dense_model = case.fit()
    sparse_model = case.fit(sparse.csr_array(case.X))
    expected = compute_outputs(dense_model, case.X_test)
    assert_outputs_close(compute_outputs(dense_model, sparse.coo_matrix(case.X_test)), expected, 1e-10)
    assert_outputs_close(
        compute_outputs(sparse_model, sparse.csc_array(case.X_test)), expected, get_tolerance(case.model)
    )
    assert_outputs_close(compute_outputs(sparse_model, case.X_test), expected, get_tolerance(case.model))


@parametrize_cases(seeds=[0])
def test_data_frame_of_sparse_columns(case):
    frame = pd.DataFrame(case.X).astype(pd.SparseDtype(float, 0))
    assert_outputs_close(
        compute_outputs(case.fit(frame), case.X_test),
        compute_outputs(case.fit(), case.X_test),
        get_tolerance(case.model),
    )


@parametrize_cases()
def test_save_and_load(case, tmp_path):
    model = case.fit(sparse.csr_array(case.X) if len(case.X) == 150 else case.X, weights=case.weights)
    gramfit.save(model, tmp_path / "first")
    loaded = gramfit.load(tmp_path / "first")
    gramfit.save(loaded, tmp_path / "second")
    assert_outputs_close(compute_outputs(loaded, case.X_test), compute_outputs(model, case.X_test), 0)
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert loaded.certificate_ == model.certificate_
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()
