"""Exported models must reproduce the originals, in onnxruntime or, without it, in onnx's reference evaluator."""

import datetime
import sys

import numpy as np
import polars as pl
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn import decomposition, preprocessing, svm
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import gramfit
from gramfit import SVC, SVR, AutoSVC, AutoSVR, EnclosingBall, KernelRidge, LinearNeuron, NuSVC, NuSVR, OneClassSVM
from gramfit.kernels import Laplacian, Linear, Polynomial, Radial, Sigmoid
from gramfit.serialization.onnx.export import export_onnx

onnx = pytest.importorskip("onnx")
try:
    import onnxruntime
except ImportError:
    onnxruntime = None

METHODS_BY_OUTPUT = {
    "label": "predict",
    "prediction": "predict",
    "scores": "decision_function",
    "probabilities": "predict_proba",
    "distance": "distances",
}
KERNELS = [
    Radial(0.3),
    Linear(),
    Polynomial(3, gamma=0.3),
    Laplacian(0.3),
    0.3 * Radial(0.7) + Polynomial(2, gamma=0.1) + 1,
    Laplacian(0.1) * Radial(0.2) * (Linear() + 2),
]
CYCLIC_FEATURE_TOLERANCE = 1e-6  # the encoder rounds a date's sine and cosine to float32, and the graph does not
X_TEST = np.random.default_rng(1).normal(size=(50, 3))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_regression_data():
    X, _, y = make_noisy_plane(120, 3)
    return X, y


def make_classification_data(class_count=2, row_count=120):
    """The labels are not consecutive, and do not first appear in sorted order."""
    X, _, _ = make_noisy_plane(row_count, 3)
    scores = X[:, 0] + X[:, 1] + np.random.default_rng(1).normal(size=row_count) / 2
    codes = np.digitize(scores, np.quantile(scores, np.arange(1, class_count) / class_count))
    codes[:class_count] = np.arange(class_count)
    return X, np.array([7, -2, 40, 3])[codes]


def run_exported_model(model, inputs):
    """Export `model`, and return its outputs by name."""
    export_onnx(model, "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    if onnxruntime is None:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator("model.onnx")
        output_names = session.output_names
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession("model.onnx", options)
        output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, inputs), strict=True))


def assert_export_matches(model, X, inputs=None, tolerance=1e-10):
    outputs = run_exported_model(model, inputs or {"X": X})
    for name, actual in outputs.items():
        if not hasattr(model, method := METHODS_BY_OUTPUT[name.rstrip("_")]):
            continue
        expected = getattr(model, method)(X)
        assert actual.shape == expected.shape
        if name.startswith("label"):
            assert actual.tolist() == expected.tolist()
        else:
            assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max(), name
    return list(outputs)


@pytest.mark.parametrize("kernel", KERNELS, ids=range(len(KERNELS)))
@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        (SVC(), ["label", "scores"]),
        (NuSVC(nu=0.7), ["label", "scores"]),
        (SVR(), ["prediction"]),
        (NuSVR(), ["prediction"]),
        (OneClassSVM(), ["label", "scores"]),
        (EnclosingBall(), ["distance"]),
        (KernelRidge(), ["prediction"]),
        (KernelRidge(fit_intercept=False), ["prediction"]),
    ],
    ids=str,
)
def test_every_estimator_with_every_kernel(model, outputs, kernel):
    X, y = make_classification_data(3, row_count=60)
    assert assert_export_matches(clone(model).set_params(kernel=kernel).fit(X + 1, y), X_TEST + 1) == outputs


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize(
    ("model", "class_count", "outputs"),
    [
        (gramfit.NystroemSVC(), 2, ["label", "scores"]),
        (gramfit.NystroemSVC(), 4, ["label", "scores"]),
        (gramfit.NystroemSVC(probability=True), 2, ["label", "scores", "probabilities"]),
        (gramfit.NystroemSVC(probability=True), 4, ["label", "scores", "probabilities"]),
        (gramfit.NystroemSVR(), 0, ["prediction"]),
        (gramfit.NystroemRidge(), 0, ["prediction"]),
    ],
    ids=str,
)
def test_nystroem_models(model, class_count, outputs, kernel):
    X, y = make_classification_data(3, row_count=200)
    y = y.argsort().argsort() * class_count // 200 if class_count else y
    y = np.column_stack([y, -y]) if isinstance(model, gramfit.NystroemRidge) else y
    assert (
        assert_export_matches(clone(model).set_params(n_components=15, kernel=kernel).fit(X + 1, y), X_TEST + 1)
        == outputs
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"break_ties": True},
        {"decision_function_shape": "ovo"},
        {"probability": True},
        {"probability": True, "decision_function_shape": "ovo"},
        {"kernel": Sigmoid(0.1, -0.5)},
    ],
    ids=str,
)
def test_votes_ties_and_probabilities(parameters, class_count):
    rng = np.random.default_rng(0)
    model = SVC(gamma=3, **parameters).fit(rng.normal(size=(700, 3)), rng.integers(class_count, size=700))
    outputs = assert_export_matches(model, rng.normal(size=(500, 3)))
    assert ("probabilities" in outputs) == ("probability" in parameters)


@pytest.mark.parametrize(
    "labels", [["ja", "כן"], [False, True], [-1.0, 3.0], np.array(["a", "b"], object), np.uint8([3, 9])]
)
def test_labels_preserve_their_type(labels):
    X, y = make_classification_data()
    assert_export_matches(SVC().fit(X, np.asarray(labels)[(y > 0).astype(int)]), X_TEST)


@pytest.mark.parametrize(
    "kernel", [Radial(0.3), Linear(), Laplacian(0.3), Polynomial(2, gamma=1e-8), Radial() + Linear()]
)
def test_large_feature_offsets_preserve_precision(kernel):
    X, y = make_regression_data()
    assert_export_matches(SVR(kernel=kernel).fit(X + 1e8, y), X_TEST + 1e8)


def test_distant_clusters_preserve_precision():
    X, y = make_regression_data()
    X[::2] += 1e7
    assert_export_matches(SVR(gamma=0.3).fit(X, y), X + 0.1)


def test_polynomial_with_primal_weights():
    X, y = make_regression_data()
    for kernel in Polynomial(3), Polynomial(2, coef0=0), Polynomial(1, gamma=0.3):
        model = KernelRidge(alpha=0, kernel=kernel).fit(X + 5, y)
        assert model.get_fitted_state().expansion.primal_weights is not None
        assert_export_matches(model, X_TEST + 5)


@pytest.mark.parametrize("model", [LinearNeuron(), LinearNeuron(fit_intercept=False), KernelRidge()], ids=str)
@pytest.mark.parametrize("target_shape", [(), (1,), (2,)])
def test_least_squares_preserves_target_shape(model, target_shape):
    assert_export_matches(
        clone(model).fit(X_TEST, np.random.default_rng(0).normal(size=(50, *target_shape))), X_TEST * 2
    )


def test_sparse_precomputed_and_empty_models():
    X, y = make_classification_data(3)
    for layout in sparse.csr_array, sparse.csr_matrix:
        assert_export_matches(SVC().fit(layout(np.maximum(X, 0)), y), X_TEST)
    assert_export_matches(SVC(kernel="precomputed").fit(Radial()(X), y), Radial()(X_TEST, X))
    assert_export_matches(SVR(epsilon=100).fit(X, y), X_TEST)
    assert_export_matches(SVC(probability=True).fit(X, y), X_TEST[:1])


@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.MinMaxScaler((-1, 0.5), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(),
    ],
    ids=str,
)
def test_pipeline_includes_its_scaler(scaler):
    X, y = make_regression_data()
    assert_export_matches(make_pipeline(scaler, SVR()).fit(X * [1, 30, 900] + 7, y), X_TEST * [2, 60, 1800])


def test_auto_models_include_scaling_and_imputation():
    X, y = make_regression_data()
    X = X * [1, 30, 900] + 1e4
    X_test = X_TEST * [1, 30, 900] + 1e4
    X_test[::7, 1] = np.nan
    fixed = {"kernel": "rbf", "C": 1.0, "gamma": 0.3}
    assert_export_matches(AutoSVR(epsilon=0.1, **fixed).fit(X, 1e5 * y), X_test)
    assert "probabilities" in assert_export_matches(
        AutoSVC(probability=True, **fixed).fit(X, np.where(y > 0, "up", "down")), X_test
    )


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    start = datetime.date(2020, 1, 1)
    size = rng.normal(1e4, 50, 150)
    color = rng.choice(["Red", "dark green", "Blue"], 150)
    return pl.DataFrame(
        {
            "size (kg)": pl.Series(np.where(rng.random(150) < 0.15, np.nan, size), nan_to_null=True),
            "label": color,
            "wet": rng.random(150) < 0.5,
            "day": [start + datetime.timedelta(int(days)) for days in rng.integers(900, size=150)],
            "price": size * 30 + np.where(color == "Red", 900, 0) + rng.normal(0, 900, 150),
        }
    ).with_columns(price_band=pl.when(pl.col("price") > 3e5).then(pl.lit("expensive")).otherwise(pl.lit("cheap")))


def convert_to_inputs(frame):
    return {
        name: column.to_numpy() if column.dtype == pl.String else column.to_physical().cast(float).to_numpy()
        for name, column in frame.to_dict().items()
    }


@pytest.mark.parametrize(
    ("target", "options"),
    [("price", "--kernel rbf -C 1"), ("price", "--model linear"), ("price_band", "--kernel rbf -C 1")],
)
def test_cli_model_reads_raw_columns(run_cli, table, target, options):
    features = table.drop("price", "price_band")
    table.select(*features.columns, target).write_csv("table.csv")
    result = run_cli("fit", "table.csv", *options.split(), "-o", "model")
    assert result.code == 0, result.err
    test_rows = features.head(6).with_columns(label=pl.Series(["RED", "blue", "Dark Green", "Red", "", "(unseen)"]))
    for rows in features, test_rows:
        outputs = assert_export_matches(gramfit.load("model"), rows, convert_to_inputs(rows), CYCLIC_FEATURE_TOLERANCE)
    assert outputs == (["prediction"] if target == "price" else ["label_", "scores", "probabilities"])


def test_cli_model_with_indexed_features(run_cli):
    X, y = make_classification_data(3)
    dump_svmlight_file(X * 50 + 100, y, "data", zero_based=False)
    assert run_cli("fit", "data", "--kernel", "rbf", "-C", 1, "-o", "model").code == 0
    assert_export_matches(gramfit.load("model"), X_TEST * 50 + 100)


def test_unseen_category_in_high_cardinality_column():
    rng = np.random.default_rng(0)
    shops = rng.permutation(np.arange(300).repeat(4))
    rows = pl.DataFrame({"shop": [f"shop {shop}" for shop in shops], "x": rng.normal(size=len(shops))})
    model = AutoSVR(kernel="rbf", C=1.0, gamma=0.5, epsilon=0.1).fit(rows, shops % 7)
    test_rows = rows.head(2).with_columns(shop=pl.Series(["shop 5", "(unseen)"]))
    assert_export_matches(model, test_rows, convert_to_inputs(test_rows))


def test_unknown_spelling_raises_at_run_time(table):
    features = table.drop("price", "price_band", "day")
    model = AutoSVR(kernel="rbf", C=1.0, gamma=0.1, epsilon=0.1).fit(features, table["price"])
    assert_export_matches(model, features, convert_to_inputs(features))
    # Only onnxruntime quotes the name of the failing node, which is the message.
    pattern = "index 4 is out of bounds" if onnxruntime is None else "column 'label' has an unknown text"
    with pytest.raises(Exception, match=pattern):
        run_exported_model(model, convert_to_inputs(features.with_columns(label=pl.lit("dark  green"))))


def test_unsupported_models_are_rejected(tmp_path):
    X, y = make_classification_data()
    wide = sparse.random_array((300, 2**21), density=1e-6, rng=0)
    for model, pattern in [
        (SVC(kernel=lambda A, B: A @ B.T).fit(X, y), "which is a function"),
        (SVC().fit(X, (y + 2).astype("datetime64[D]")), "does not support labels of dtype"),
        (make_pipeline(decomposition.PCA(), SVC()).fit(X, y), "step PCA"),
        (svm.SVC().fit(X, y), "Only gramfit's models"),
        (OneClassSVM(nu=1, gamma=1).fit(wide), "limited to 2 GB"),
    ]:
        with pytest.raises((TypeError, ValueError), match=pattern):
            export_onnx(model, "model.onnx")
    with pytest.raises(NotFittedError):
        export_onnx(SVC(), "model.onnx")
    assert not list(tmp_path.iterdir())


def test_missing_extra_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"gramfit\[onnx\]"):
        export_onnx(SVC(), "model.onnx")
