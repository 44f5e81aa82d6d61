import gc
import pickle
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import gramfit
from gramfit import NystroemRidge, NystroemSVC, NystroemSVR
from gramfit.backends import get_backend
from gramfit.kernels import Linear, Radial
from gramfit.solvers.nystroem.newton import RetainedRows
from gramfit.utils.threads import generate_slices

MODELS = [NystroemSVC(n_components=30), NystroemSVR(n_components=30), NystroemRidge(n_components=30)]
parametrize_models = pytest.mark.parametrize("model", MODELS, ids=repr)


def make_dataset(model, row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    target = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.normal(size=row_count)
    if isinstance(model, NystroemSVC):
        return X, np.array(["low", "middle", "high"])[np.digitize(target, [-0.5, 0.5])]
    return X, target


def compute_outputs(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def compute_reference_features(model, X):
    """The Nyström feature map, from an eigendecomposition."""
    eigenvalues, vectors = np.linalg.eigh(model.kernel_(model.components_))
    return model.kernel_(X, model.components_) @ (vectors / np.sqrt(eigenvalues))


@pytest.mark.parametrize("row_count", [300, 30_000])
def test_ridge_matches_linear_ridge_on_features(row_count):
    X, target = make_dataset(None, row_count)
    Y = np.column_stack([target, X[:, 3] ** 2 + 1000])
    weights = np.random.default_rng(1).exponential(size=row_count)
    model = NystroemRidge(n_components=40, alpha=0.3, tol=1e-12).fit(X, Y, weights)
    features = compute_reference_features(model, X)
    expected = linear_model.Ridge(0.3).fit(features, Y, weights)
    np.testing.assert_allclose(model.predict(X), expected.predict(features), atol=1e-4)
    optimum = weights @ ((expected.predict(features) - Y) ** 2).sum(axis=1) + 0.3 * (expected.coef_**2).sum()
    optimum /= 2
    assert model.certificate_.primal == pytest.approx(optimum, rel=1e-9)
    loose_certificate = clone(model).set_params(tol=0.1).fit(X, Y, weights).certificate_
    assert loose_certificate.dual <= optimum * (1 + 1e-12)
    assert optimum <= loose_certificate.primal * (1 + 1e-12)


@pytest.mark.parametrize("kernel", [{"kernel": "rbf"}, {"kernel": "linear"}, {"kernel": "poly", "coef0": 1}], ids=str)
@pytest.mark.parametrize(("model_class", "reference_class"), [(NystroemSVC, svm.SVC), (NystroemSVR, svm.SVR)])
def test_full_basis_matches_exact_svm(model_class, reference_class, kernel):
    X, target = make_dataset(None, 150)
    y = target > 0 if model_class is NystroemSVC else target
    model = model_class(C=3, tol=1e-7, **kernel).fit(X, y)
    reference = reference_class(C=3, tol=1e-7, **kernel).fit(X, y)
    np.testing.assert_allclose(compute_outputs(model, X + 0.1), compute_outputs(reference, X + 0.1), atol=2e-3)


@pytest.mark.parametrize(("model_class", "reference_class"), [(NystroemSVC, gramfit.SVC), (NystroemSVR, gramfit.SVR)])
def test_certificate_brackets_optimum_on_basis(model_class, reference_class):
    X, target = make_dataset(None, 20_000)
    y = target > 0.5 if model_class is NystroemSVC else target
    model = model_class(n_components=20).fit(X, y)
    certificate = model.certificate_
    reference = reference_class(kernel="linear", tol=1e-5).fit(compute_reference_features(model, X), y).certificate_
    assert certificate.dual <= reference.primal
    assert reference.dual <= certificate.primal <= reference.primal * (1 + 1e-3)
    assert (certificate.approximate, certificate.converged, certificate.basis, certificate.rows) == (
        True,
        True,
        20,
        20_000,
    )
    assert 1 < certificate.passes <= 10


@parametrize_models
@pytest.mark.parametrize("chunk_size", [999, 40_000])
def test_fit_chunks_matches_fit(model, chunk_size):
    X, y = make_dataset(model, 50_000)
    weights = np.where(np.arange(len(y)) < 1000, 0.0, np.where(X[:, 0] > 1, 2.0, 1.0))
    calls = []

    def read_chunks():
        calls.append(1)
        row_slices = [slice(start, start + chunk_size) for start in range(0, 60_000, chunk_size)]
        return ((X[row_slice], y[row_slice], weights[row_slice]) for row_slice in row_slices)

    expected = clone(model).fit(X, y, weights)
    chunked = clone(model).set_params(n_jobs=1).fit_chunks(read_chunks)
    np.testing.assert_allclose(compute_outputs(chunked, X[:500]), compute_outputs(expected, X[:500]), atol=1e-7)
    assert len(calls) == chunked.certificate_.passes


@parametrize_models
def test_large_feature_offsets_preserve_precision(model):
    X, y = make_dataset(model, 200)
    model = clone(model).set_params(n_components=200, gamma=0.5, tol=1e-6)
    np.testing.assert_allclose(
        compute_outputs(clone(model).fit(X + 1e7, y), X + 1e7), compute_outputs(model.fit(X, y), X), atol=5e-3
    )


@pytest.mark.parametrize(
    "kernel", ["laplacian", "sigmoid", Radial(0.3) + 0.1 * Linear(), Radial(0.3).compute_block], ids=str
)
def test_other_kernels(kernel):
    X = np.random.default_rng(0).normal(size=(12_000, 3))
    assert NystroemSVC(kernel=kernel, n_components=25, gamma=0.1).fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) > 0.95


def test_rare_class_in_last_chunk_is_learned():
    X, target = make_dataset(None, 60_000)
    y = (target > 0).astype(int)
    X[-3:] = X[-3:] / 10 + [2, 2, 2, -2]
    y[-3:] = 2
    model = NystroemSVC(n_components=40, class_weight="balanced")
    model.fit_chunks(lambda: zip(np.split(X, 6), np.split(y, 6), strict=True))
    assert model.predict(X[-3:]).tolist() == [2, 2, 2]


def test_zero_class_weight_equals_removing_class():
    X, y = make_dataset(MODELS[0], 300)
    model = NystroemSVC(n_components=20, class_weight={"high": 0, "low": 2}).fit(X, y)
    mask = y != "high"
    assert model.classes_.tolist() == ["low", "middle"]
    expected = NystroemSVC(n_components=20, gamma=model.gamma_).fit(X[mask], y[mask], np.where(y[mask] == "low", 2, 1))
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-7)


def test_ridge_converges_when_sample_misses_heavily_weighted_rows():
    X, target = make_dataset(None, 40_000)
    weights = np.where(np.arange(len(target)) % 1000, 1.0, 1e7)
    model = NystroemRidge(n_components=60, alpha=1e-3).fit(X, target, weights)
    assert model.certificate_.passes < 20
    np.testing.assert_allclose(model.predict(X[::1000]), target[::1000], atol=0.05)


@pytest.mark.parametrize("model_class", [NystroemSVR, NystroemRidge])
@pytest.mark.parametrize("row_count", [1, 20_000])
def test_constant_columns_and_targets(model_class, row_count):
    X, target = make_dataset(None, row_count)
    np.testing.assert_allclose(model_class(n_components=10).fit(X, 0 * target + 7).predict(X[:5]), 7, atol=1e-9)
    assert np.ptp(model_class(kernel="linear").fit(0 * X, target).predict(X[:5])) == 0


@parametrize_models
def test_memory_does_not_grow_with_row_count(model):
    def measure_peak_memory(chunk_count):
        tracemalloc.start()
        fitted = clone(model).set_params(n_components=10, max_iter=2, tol=1e-14, n_jobs=1)
        with pytest.warns(ConvergenceWarning, match="max_iter=2"):
            fitted.fit_chunks(lambda: (make_dataset(model, 40_000, seed) for seed in range(chunk_count)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(3) * 1.3 > measure_peak_memory(9)


@parametrize_models
def test_saved_and_pickled_models_predict_identically(model, tmp_path):
    X, y = make_dataset(model, 300)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = clone(model).fit(frame, y)
    gramfit.save(model, tmp_path / "model")
    for copy in gramfit.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(compute_outputs(copy, frame), compute_outputs(model, frame))
        np.testing.assert_array_equal(copy.predict(frame), model.predict(frame))
        assert copy.certificate_ == model.certificate_


def test_random_state_determines_landmarks():
    X, target = make_dataset(None, 300)
    default, seed_0, seed_1 = (NystroemRidge(n_components=5, random_state=seed).fit(X, target) for seed in (None, 0, 1))
    np.testing.assert_array_equal(default.components_, seed_0.components_)
    assert not np.array_equal(default.components_, seed_1.components_)


def test_basis_exceeding_memory_is_rejected_before_reading():
    with pytest.raises(ValueError, match=r"1,000,000 landmarks needs about [\d,]+ MB.*Decrease n_components to"):
        NystroemRidge(n_components=10**6).fit_chunks(lambda: pytest.fail("the rows were read"))


def test_invalid_chunks_are_reported_and_leave_model_unchanged():
    X, target = make_dataset(None, 20_000)
    model = NystroemRidge(n_components=10).fit(X, target)
    single_use_iterator = iter([(X, target)])
    expected = model.predict(X[:5])
    for read_chunks, pattern in [
        (lambda: single_use_iterator, "must restart from the first row"),
        (lambda: [], "no rows"),
        (lambda: [(X, target), (X[:, :2], target)], "In the chunk at index 1: .* 2 features"),
        (lambda: [(X, target), (X, target * np.nan)], "In the chunk at index 1: .* NaN"),
        (lambda: [(X * 1e200, target)], "overflow"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            model.fit_chunks(read_chunks)
    with pytest.raises(TypeError, match="Expected chunks to be a function"):
        model.fit_chunks([(X, target)])
    np.testing.assert_array_equal(model.predict(X[:5]), expected)


def test_fit_releases_features_without_garbage_collection():
    X = np.random.default_rng(0).normal(size=(500, 2))
    gc.collect()
    gc.disable()
    try:
        NystroemSVC(n_components=20).fit(X, X[:, 0] * X[:, 1] > 0)
        assert not any(type(instance) is RetainedRows for instance in gc.get_objects())
    finally:
        gc.enable()


def test_holdout_calibration_is_independent_of_row_order():
    X = np.random.default_rng(0).normal(size=(12_000, 2))
    model = NystroemSVR(n_components=10, intervals=True, tol=1e-5)
    forward, backward = (clone(model).fit(rows, np.sin(3 * rows[:, 0])).predict_interval(X) for rows in (X, X[::-1]))
    np.testing.assert_allclose(np.diff(forward), np.diff(backward), rtol=2e-3)


def test_duplicate_rows_do_not_narrow_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3300, 5))
    y = np.sin(X[:, 0]) + rng.normal(size=len(X))
    model = NystroemSVR(C=30, gamma=1, intervals=True).fit(X[:300].repeat(5, axis=0), y[:300].repeat(5))
    low, high = model.predict_interval(X[300:], 0.9).T
    assert np.mean((low <= y[300:]) & (y[300:] <= high)) == pytest.approx(0.9, abs=0.1)


def test_large_c_on_many_noisy_rows_converges():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=len(X)) > 0
    assert NystroemSVC(n_components=120, C=600, gamma=0.3).fit(X, y).certificate_.converged


@parametrize_models
def test_pass_totals_are_independent_of_thread_timing(model, monkeypatch):
    X, y = make_dataset(model, 20_000)

    def fit_with_slice_order(step):
        def compute_product_in_order(rows, columns, coef, transform):
            values = rows.compute_product(columns, coef)
            weights = [transform(row_slice, values[row_slice]) for row_slice in generate_slices(len(rows), 777)[::step]]
            return columns.compute_product(rows, np.concatenate(weights[::step]))

        matrix = get_backend().create_kernel_matrix(Radial(), X, np.arange(2))
        monkeypatch.setattr(type(matrix), "compute_forward_backward_product", compute_product_in_order)
        return clone(model).fit(X, y)

    forward = fit_with_slice_order(1)
    backward = fit_with_slice_order(-1)
    assert forward.certificate_ == backward.certificate_
    np.testing.assert_array_equal(compute_outputs(forward, X[:100]), compute_outputs(backward, X[:100]))


@parametrize_models
def test_features_of_batched_backend_give_same_model(model, monkeypatch):
    X, y = make_dataset(model, 2000)
    expected = clone(model).fit(X, y)
    backend = get_backend()
    monkeypatch.setattr(type(backend), "cost_model", replace(backend.cost_model, is_batched=True))
    monkeypatch.setattr("gramfit.solvers.nystroem.problem.call_lapack", lambda *_: pytest.fail("dtrmm ran on the host"))
    np.testing.assert_allclose(compute_outputs(clone(model).fit(X, y), X), compute_outputs(expected, X), atol=1e-7)


@pytest.mark.parametrize("is_binary", [True, False])
def test_log_probabilities_match_probabilities(is_binary):
    model = NystroemSVC(n_components=30, probability=True)
    X, y = make_dataset(model, 300)
    model.fit(X, y == "high" if is_binary else y)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert not hasattr(NystroemSVC(), "predict_log_proba")


@parametrize_models
@pytest.mark.parametrize(("kernel", "message"), [("precomputed", "precomputed"), (np.inner, "unsupported Custom")])
def test_unsupported_kernel_is_rejected_before_any_chunk_is_read(model, kernel, message, monkeypatch):
    def reject_kernel(kernel):
        raise ValueError(f"unsupported {type(kernel).__name__}")

    backend = SimpleNamespace(check_kernel=reject_kernel)
    monkeypatch.setattr("gramfit.estimators.nystroem.base.get_backend", lambda device: backend)
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(kernel=kernel, device="cuda").fit_chunks(lambda: pytest.fail("a chunk was read"))


@parametrize_models
def test_fitted_state_recreates_estimator(model):
    X, y = make_dataset(model, 300)
    fitted = clone(model).fit(X, y)
    restored = type(model).from_fitted_state(fitted.get_fitted_state(), **model.get_params())
    np.testing.assert_array_equal(restored.predict(X), fitted.predict(X))
    assert (restored.n_iter_, restored.gamma_, restored.n_features_in_) == (fitted.n_iter_, fitted.gamma_, 4)
