"""`save_libsvm` and `load_libsvm`, checked against LIBSVM's own programs."""

import re
from pathlib import Path

import numpy as np
import pytest
from libsvm_tools import (
    C_SVC,
    CLASSIFICATION_TYPES,
    EPSILON_SVR,
    NU_SVC,
    NU_SVR,
    ONE_CLASS,
    SVM_TYPES,
    make_dataset,
    run_libsvm,
    write_data_file,
)
from oracle import to_dense
from scipy import sparse
from sklearn.base import clone

import gramfit
from gramfit import SVC, SVR, EnclosingBall, NuSVC, NuSVR, OneClassSVM, load_libsvm, save_libsvm
from gramfit.kernels import Linear, Polynomial, Radial

ESTIMATOR_CLASSES = [SVC, NuSVC, OneClassSVM, SVR, NuSVR]
KERNELS = [{"kernel": "rbf"}, {"kernel": "linear"}, {"kernel": Polynomial(2)}, {"kernel": "sigmoid", "gamma": 0.05}]
MODEL_TEXT = """svm_type c_svc
kernel_type polynomial
degree 2
gamma 0.5
coef0 1
nr_class 3
total_sv 3
rho 0.5 -0.25 1
label 3 1 2
probA -1 -2 -3
probB 0.5 0 -0.5
nr_sv 1 1 1
SV
1 0.5 1:1 2:0.25
-1 2 2:-1
-0.5 -2 1:-1.5
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_decision_values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def read_laplace_scale(path):
    return float(re.search("probA (.*)", Path(path).read_text())[1])


def predict_with_libsvm(X, *flags, index_base=1):
    run_libsvm("svm-predict", *flags, write_data_file("test", X, [0] * X.shape[0], index_base), "model", "out")
    return np.loadtxt("out", skiprows=len(flags) // 2)


@pytest.mark.parametrize("kernel", KERNELS, ids=["rbf", "linear", "poly", "sigmoid"])
@pytest.mark.parametrize(
    ("svm_type", "class_count"), [(C_SVC, 2), (C_SVC, 4), (NU_SVC, 3), (ONE_CLASS, 2), (EPSILON_SVR, 2), (NU_SVR, 2)]
)
def test_saved_model_predicts_the_same_in_gramfit_and_libsvm(svm_type, class_count, kernel):
    X, y = make_dataset(svm_type, class_count)
    Z = make_dataset(C_SVC, seed=9)[0] + 2
    model = ESTIMATOR_CLASSES[svm_type](**kernel).fit(X + 2, y)
    save_libsvm(model, "model")
    loaded = load_libsvm("model")
    assert type(loaded) is type(model)
    assert compute_decision_values(loaded, Z) == pytest.approx(compute_decision_values(model, Z), rel=1e-7, abs=1e-7)
    assert loaded.weight_norm_ == pytest.approx(model.weight_norm_, rel=1e-4, nan_ok=True)
    assert (loaded.support_vectors_ == model.support_vectors_).all()
    assert (loaded.dual_coef_ == model.dual_coef_).all()
    assert predict_with_libsvm(Z) == pytest.approx(model.predict(Z), abs=1e-7)


@pytest.mark.parametrize("class_count", [2, 4])
def test_probabilities_keep_their_classes_in_both_directions(class_count):
    X, y = make_dataset(C_SVC, class_count)
    model = SVC(probability=True).fit(X, y)
    save_libsvm(model, "model")
    assert load_libsvm("model").predict_proba(X) == pytest.approx(model.predict_proba(X), abs=1e-12)
    assert predict_with_libsvm(X, "-b", 1)[:, 1:] == pytest.approx(model.predict_proba(X), abs=5e-3)
    run_libsvm("svm-train", "-b", 1, write_data_file("data", X, y), "model")
    loaded = load_libsvm("model")
    assert loaded.classes_.tolist() == sorted(set(y))
    expected = predict_with_libsvm(X, "-b", 1)[:, 1:][:, np.argsort(y[:class_count])]
    assert loaded.predict_proba(X) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("kernel_type", range(4))
@pytest.mark.parametrize("svm_type", SVM_TYPES)
def test_models_trained_by_libsvm_load(svm_type, kernel_type):
    X, y = make_dataset(svm_type, 3)
    Z = make_dataset(C_SVC, seed=9)[0]
    run_libsvm("svm-train", "-s", svm_type, "-t", kernel_type, "-r", 1, write_data_file("data", X + 1, y), "model")
    loaded = load_libsvm("model")
    predicted = loaded.predict(Z)
    expected = predict_with_libsvm(Z)
    # Tied votes go to the lowest label, and in LIBSVM to the one that the file names first.
    is_untied = (
        np.ptp(loaded.decision_function(Z).round(), axis=1) > 0 if svm_type in CLASSIFICATION_TYPES else slice(None)
    )
    assert predicted[is_untied] == pytest.approx(expected[is_untied], abs=1e-8)
    if kernel_type == 0 and svm_type not in CLASSIFICATION_TYPES:
        assert Z @ loaded.coef_[0] + loaded.intercept_ == pytest.approx(compute_decision_values(loaded, Z))


def test_laplace_scale_gives_intervals_and_round_trips():
    X, y = make_dataset(EPSILON_SVR)
    run_libsvm("svm-train", "-s", 3, "-b", 1, write_data_file("data", X, y), "model")
    sigma = read_laplace_scale("model")
    loaded = load_libsvm("model")
    assert np.diff(loaded.predict_interval(X, 0.95)) == pytest.approx(2 * sigma * np.log(20))
    save_libsvm(loaded, "resaved")
    assert read_laplace_scale("resaved") == pytest.approx(sigma, rel=1e-14)


@pytest.mark.parametrize("svm_type", SVM_TYPES)
def test_imported_model_is_uncertified_and_can_be_saved_and_refitted(svm_type):
    X, y = make_dataset(svm_type)
    save_libsvm(ESTIMATOR_CLASSES[svm_type]().fit(X, y), "model")
    loaded = load_libsvm("model")
    certificate = loaded.certificate_
    assert (certificate.converged, certificate.reason, certificate.gap) == (False, "imported", np.inf)
    gramfit.save(loaded, "model.gramfit")
    assert gramfit.load("model.gramfit").certificate_ == certificate
    assert (compute_decision_values(gramfit.load("model.gramfit"), X) == compute_decision_values(loaded, X)).all()
    assert clone(loaded).fit(X, y).certificate_.converged
    assert loaded.set_params(warm_start=True).fit(X, y).certificate_.converged


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_index_base_and_feature_count_round_trip_with_zero_outer_columns(zero_based, kernel):
    X, y = make_dataset(EPSILON_SVR)
    X = sparse.csr_array(np.pad(X, [(0, 0), (2, 20)]))
    Z = np.random.default_rng(0).normal(size=(9, 25))
    model = SVR(kernel=kernel, gamma=0.1).fit(X, y)
    save_libsvm(model, "model", zero_based=zero_based)
    assert load_libsvm("model").predict(Z) == pytest.approx(model.predict(Z))
    assert load_libsvm("model", n_features=30).predict(np.pad(Z, [(0, 0), (0, 5)])) == pytest.approx(model.predict(Z))
    assert predict_with_libsvm(Z, index_base=0 if zero_based else 1) == pytest.approx(model.predict(Z))
    with pytest.raises(ValueError, match="25 or more"):
        load_libsvm("model", n_features=24)


def test_precomputed_model_round_trips():
    X, y = make_dataset(C_SVC, 3)
    K = Radial(0.5)(X)
    model = SVC(kernel="precomputed").fit(K, y)
    save_libsvm(model, "model")
    loaded = load_libsvm("model", n_features=len(K))
    gramfit.save(loaded, "model.gramfit")
    assert np.isnan(gramfit.load("model.gramfit").weight_norm_).all()
    assert loaded.support_.tolist() == model.support_.tolist()
    assert loaded.decision_function(K) == pytest.approx(model.decision_function(K))
    assert (predict_with_libsvm(np.column_stack([np.ones(len(K)), K]), index_base=0) == model.predict(K)).all()


def test_large_offsets_keep_precision_or_raise():
    X, y = make_dataset(C_SVC)
    for model in SVC(gamma=0.5), SVC(kernel="linear"):
        save_libsvm(model.fit(X + 1e6, y), "model")
        assert compute_decision_values(load_libsvm("model"), X + 1e6) == pytest.approx(
            compute_decision_values(model, X + 1e6), abs=1e-7
        )
    with pytest.raises(ValueError, match="cannot hold this model"):
        save_libsvm(SVC(kernel=Polynomial(2, gamma=1e-18), C=1e30).fit(X + 1e16 / 4, y), "model")


@pytest.mark.parametrize("class_count", [2, 3])
def test_coefficients_need_not_sum_to_zero(run_cli, class_count):
    text = MODEL_TEXT.replace("1 0.5 1:1", "4 3 1:1")
    if class_count == 2:
        text = "svm_type c_svc\nkernel_type linear\nnr_class 2\ntotal_sv 2\nrho 1\nlabel 1 2\nnr_sv 1 1\nSV\n"
        text += "3 1:1 2:2\n-1 1:4\n"
    Path("model").write_text(text)
    Z = np.random.default_rng(0).normal(size=(200, 2)) * 2
    assert run_cli("svm-predict", write_data_file("test", Z, [0] * 200), "model", "predictions").code == 0
    assert (np.loadtxt("predictions") == predict_with_libsvm(Z)).all()


@pytest.mark.parametrize(
    ("model", "y", "expected_message"),
    [
        (SVC(), ["no", "yes"], "32-bit integers"),
        (SVC(), ["1", "01"], "distinct"),
        (SVC(), [0, 2**31], "32-bit"),
        (SVC(kernel="laplacian"), [0, 1], "no Laplacian kernel"),
        (SVC(kernel=Linear() + Radial()), [0, 1], "no Sum kernel"),
        (EnclosingBall(), None, "Got EnclosingBall"),
    ],
)
def test_unsupported_models_raise(model, y, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        save_libsvm(model.fit([[0], [1]], y), "model")
    assert not Path("model").exists()


def test_boolean_labels_are_saved_as_integers():
    save_libsvm(SVC().fit([[0], [1]], [True, False]), "model")
    assert load_libsvm("model").predict([[0], [1]]).tolist() == [1, 0]


def test_file_truncated_at_any_byte_raises():
    for length in range(len(MODEL_TEXT)):
        Path("model").write_text(MODEL_TEXT[:length])
        with pytest.raises(ValueError, match="truncated"):
            load_libsvm("model")


def test_whitespace_and_byte_order_mark_are_ignored():
    Path("clean").write_text(MODEL_TEXT)
    Path("model").write_bytes(("\ufeff\n" + MODEL_TEXT.replace(" ", " \t") + "\n").replace("\n", " \r\n").encode())
    assert (to_dense(load_libsvm("model").dual_coef_) == to_dense(load_libsvm("clean").dual_coef_)).all()


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("c_svc", "svc", "line 1: svm_type must be one of"),
        ("degree 2\n", "", "no degree line"),
        ("degree 2", "degree 2.5", "line 3: degree must be an integer"),
        ("gamma 0.5", "gamma 0,5", "line 4: '0,5'"),
        ("gamma 0.5", "gamma -1", "line 4: gamma must be 0 or more"),
        ("coef0 1", "coef0 1\ncoef0 2", "line 6: coef0 occurs twice"),
        ("nr_class 3", "nr_class 999999999", "line 6"),
        ("rho 0.5 ", "rho ", "line 8: rho needs 3 values"),
        ("rho 0.5", "rho nan", "line 8"),
        ("label 3 1", "label 1 1", "each class once"),
        ("probB 0.5 0 -0.5\n", "", "no probB line"),
        ("nr_sv 1 1 1", "nr_sv 1 1 2", "add up"),
        ("nr_sv 1 1 1", "nr_sv 3 1 -1", "line 12"),
        ("-1 2 2:-1", "-1 2:-1", "line 15"),
        ("-1 2 2:-1", "-1 2 3 2:-1", "line 15"),
        ("2:-1", "2:1_0", "line 15"),
        ("2:-1", "99999999999:1", "line 15"),
        ("2:-1", "2:1e300", "overflow"),
        ("1:-1.5\n", "1:-1.5\n1 1 1:1\n", "extra lines"),
        ("polynomial", "precomputed", "line 14: a serial number"),
    ],
)
def test_malformed_file_raises_with_its_location(old_text, new_text, expected_message):
    Path("model").write_text(MODEL_TEXT.replace(old_text, new_text))
    with pytest.raises(ValueError, match=expected_message):
        load_libsvm("model")
