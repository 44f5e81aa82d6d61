"""Vary one parameter or data property at a time, against the fastest peer. Rows are sorted by ascending ratio."""

import importlib
import warnings
from dataclasses import dataclass, field
from statistics import geometric_mean

import cases
import numpy as np
from harness import (
    LIBRARIES,
    PEERS,
    create_estimator,
    format_duration,
    is_selected,
    measure_time,
    print_table,
    report_target,
    run_in_subprocess,
)
from scipy import sparse
from sklearn import datasets

# The submodule and class of each peer estimator that is outside the library's SVM module.
NON_SVM_EQUIVALENTS = {
    "LinearNeuron": ("linear_model", "LinearRegression"),
    "KernelRidge": ("kernel_ridge", "KernelRidge"),
}
ONEDAL_ESTIMATORS = {"SVC", "SVR", "NuSVC", "NuSVR", "LinearNeuron"}


@dataclass(frozen=True)
class SweepCase:
    name: str
    estimator_name: str = "SVC"
    parameters: dict = field(default_factory=dict)
    row_count: int = 5000
    feature_count: int = 20
    class_count: int = 2
    variant: str = ""  # a modification of the generated data
    source: str = ""  # a file in the data directory, which replaces the generated data
    test_row_count: int = 2000

    @property
    def is_regression(self):
        return self.estimator_name not in ("SVC", "NuSVC", "OneClassSVM")


ESTIMATOR_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearNeuron"]
RBF_PARAMETERS = {"kernel": "rbf", "gamma": 0.05}
CASES = [
    *(
        SweepCase(f"{name}, 150 rows", name, row_count=150, feature_count=4, test_row_count=1)
        for name in ESTIMATOR_NAMES
    ),
    SweepCase("KernelRidge, 150 rows", "KernelRidge", RBF_PARAMETERS, row_count=150, feature_count=4, test_row_count=1),
    SweepCase(
        "probabilities, 150 rows",
        "SVC",
        {"probability": True},
        row_count=150,
        feature_count=4,
        class_count=3,
        test_row_count=1,
    ),
    SweepCase("data frame, 150 rows", row_count=150, feature_count=4, variant="frame", test_row_count=1),
    SweepCase("sparse, 150 rows", row_count=150, feature_count=50, variant="sparse", test_row_count=1),
    *(SweepCase(name, name) for name in ESTIMATOR_NAMES),
    SweepCase("KernelRidge", "KernelRidge", RBF_PARAMETERS, row_count=4000),
    SweepCase("probabilities", parameters={"probability": True}, row_count=3000, class_count=3),
    SweepCase("600 rows", row_count=600),
    SweepCase("20,000 rows", row_count=20_000),
    *(
        SweepCase(f"{count:,} columns", feature_count=count, row_count=min(5000, 6_000_000 // count))
        for count in (2, 100, 1000, 5000)
    ),
    *(SweepCase(f"{count} classes", class_count=count) for count in (5, 30, 100)),
    *(SweepCase(variant, variant=variant) for variant in ("imbalanced", "duplicates", "float32", "frame")),
    SweepCase("sparse", feature_count=5000, variant="sparse"),
    *(SweepCase(f"C={C:g}", parameters={"C": C}, feature_count=8) for C in (0.01, 100, 10_000)),
    *(SweepCase(f"γ={gamma:g}", parameters={"gamma": gamma}) for gamma in (0.0005, 0.005, 0.5, 5)),
    *(SweepCase(f"{kernel} kernel", parameters={"kernel": kernel}) for kernel in ("linear", "poly", "sigmoid")),
    SweepCase(
        "linear kernel, 500 columns", parameters={"kernel": "linear", "C": 0.01}, feature_count=500, row_count=3000
    ),
    SweepCase("precomputed", parameters={"kernel": "precomputed"}, variant="precomputed"),
    SweepCase("one thread", parameters={"n_jobs": 1}),
    SweepCase("one new row", test_row_count=1),
    SweepCase("a million new rows", row_count=300, feature_count=8, test_row_count=10**6),
    SweepCase("LinearNeuron, a million rows", "LinearNeuron", row_count=10**6, test_row_count=10**6),
    *(
        SweepCase(name, parameters={"C": 10}, source=f"libsvm/{name}")
        for name in ("heart_scale", "svmguide1", "svmguide2")
    ),
    *(SweepCase(name, parameters={"C": 10}, source=f"libsvm/{name}.gz") for name in ("svmguide3", "splice")),
    SweepCase("cpusmall", "SVR", {"C": 10}, source="libsvm/cpusmall.gz"),
]


def generate_dataset(case):
    """Return X, y, X_test and y_test: clusters in at most 12 latent variables, mixed into the features with noise."""
    sample_count = case.row_count + case.test_row_count
    latent_count = min(case.feature_count, 12)
    rng = np.random.default_rng(0)
    class_fractions = [0.98] if case.variant == "imbalanced" else None
    Z, y = datasets.make_classification(
        sample_count,
        latent_count,
        n_informative=latent_count,
        n_redundant=0,
        n_classes=case.class_count,
        weights=class_fractions,
        random_state=0,
    )
    X = Z @ rng.normal(size=(latent_count, case.feature_count)) if case.feature_count > latent_count else Z
    X = cases.standardize(X + 0.3 * X.std() * rng.normal(size=X.shape))
    if case.is_regression:
        y = cases.standardize(np.sin(Z[:, 0]) + Z[:, 1] * Z[:, -1] / 4 + 0.3 * rng.normal(size=sample_count))
    train = slice(case.row_count)
    test = slice(case.row_count, None)
    if case.variant == "duplicates":
        indices = np.random.default_rng(1).integers(sample_count // 5, size=sample_count)
        X = X[indices]
        y = y[indices]
    elif case.variant == "sparse":
        density = max(0.01, 5 / case.feature_count)
        X = sparse.csr_matrix(X * (rng.random(X.shape) < density))
    elif case.variant == "precomputed":
        squared_norms = (X**2).sum(axis=1)
        X = np.exp(X @ X[train].T / 10 - np.add.outer(squared_norms, squared_norms[train]) / 20)
    return X[train], y[train], X[test], y[test]


def load_dataset(case, data_directory, dtype):
    if case.source:
        file_case = cases.Case(case.name, case.source, {}, estimator_name=case.estimator_name)
        X, y, X_test, y_test = cases.load_case(file_case, data_directory)
    else:
        X, y, X_test, y_test = generate_dataset(case)
    if case.variant == "float32":
        dtype = np.float32
    X = X.astype(dtype)
    X_test = X_test.astype(dtype)
    if case.variant == "frame":
        import pandas

        X = pandas.DataFrame(X).add_prefix("x")
        X_test = pandas.DataFrame(X_test).add_prefix("x")
    return X, y, X_test, y_test


def create_model(library, case):
    parameters = dict(case.parameters)
    if library == "scikit-learn":
        parameters.pop("n_jobs", None)
    if library == "gramfit" or case.estimator_name not in NON_SVM_EQUIVALENTS:
        return create_estimator(library, case.estimator_name, parameters)
    package_name = LIBRARIES[library].module_name.partition(".")[0]
    submodule_name, class_name = NON_SVM_EQUIVALENTS[case.estimator_name]
    return getattr(importlib.import_module(f"{package_name}.{submodule_name}"), class_name)(**parameters)


def measure_call_time(function):
    """Return the minimum time of up to 200 calls in half a second; of at least two, unless one takes a second."""
    times = [measure_time(function)]
    if times[0] < 1:
        times.append(measure_time(function))
    while sum(times) < 0.5 and len(times) < 200:
        times.append(measure_time(function))
    return min(times)


def is_supported(library, case):
    """Return False where oneDAL would fall back on scikit-learn."""
    if not library.startswith("oneDAL"):
        return True
    return case.estimator_name in ONEDAL_ESTIMATORS and case.variant != "precomputed"


def measure_case(library, case, data_directory):
    X, y, X_test, y_test = load_dataset(case, data_directory, LIBRARIES[library].dtype)
    model = create_model(library, case)
    if library == "gramfit":
        model.fit(X, y)  # this also compiles
        if not model.certificate_.converged:
            raise RuntimeError(f"{case.name} did not converge: {model.certificate_}")
    fit_seconds = measure_call_time(lambda: model.fit(X, y))
    model.predict(X_test[:1000])
    predict_seconds = measure_call_time(lambda: model.predict(X_test))
    has_score = hasattr(model, "score") and len(y_test) > 1
    score = f"{model.score(X_test[:5000], y_test[:5000]):.3f}" if has_score else ""
    return {"fit": fit_seconds, "predict": predict_seconds, "score": score, "shape": X.shape}


def measure_library(library, data_directory, selected_names):
    warnings.simplefilter("ignore", FutureWarning)
    return {
        case.name: measure_case(library, case, data_directory)
        for case in CASES
        if is_supported(library, case) and is_selected(case.name, selected_names)
    }


def print_results(results_by_library):
    rows_with_ratios = []
    large_fit_ratios = []
    large_predict_ratios = []
    slower_calls = []
    for case in CASES:
        result = results_by_library["gramfit"].get(case.name)
        if result is None:
            continue
        peer_results = {peer: results_by_library[peer][case.name] for peer in PEERS if is_supported(peer, case)}
        fastest = min(peer_results.values(), key=lambda peer_result: peer_result["fit"])
        float64_peers = [peer for peer in peer_results if LIBRARIES[peer].dtype is np.float64]
        fit_ratio = fastest["fit"] / result["fit"]
        predict_ratio = min(peer_results[peer]["predict"] for peer in float64_peers) / result["predict"]
        if fastest["fit"] > 0.05 and case.estimator_name not in NON_SVM_EQUIVALENTS:
            large_fit_ratios.append(fit_ratio)
            large_predict_ratios.append(predict_ratio)
        for method in ("fit", "predict"):
            if result[method] > peer_results["scikit-learn"][method]:
                slower_calls.append(f"{case.name} ({method})")
        row = [
            case.name,
            "{:,} × {:,}".format(*result["shape"]),
            format_duration(1000 * fastest["fit"]),
            format_duration(1000 * result["fit"]),
            f"{fit_ratio:.1f}",
            f"{predict_ratio:.1f}",
            f"{result['score']} / {fastest['score']}" if result["score"] else "",
        ]
        rows_with_ratios.append((fit_ratio, row))
    header = ["Case", "Shape", "Fit: fastest peer, ms", "gramfit", "Ratio", "Predict ratio", "Score: ours / peer's"]
    print_table("Sweep", header, [row for _, row in sorted(rows_with_ratios)])
    if large_fit_ratios:
        fit_mean = geometric_mean(large_fit_ratios)
        predict_mean = geometric_mean(large_predict_ratios)
        report_target(f"SVM fits that take the peer over 50 ms: {fit_mean:.1f}× on average; at least 6×", fit_mean >= 6)
        report_target(f"The worst of them: {min(large_fit_ratios):.1f}×; at least 2×", min(large_fit_ratios) >= 2)
        report_target(f"Their predictions: {predict_mean:.1f}× on average; at least 4×", predict_mean >= 4)
    exceptions = f", except {'; '.join(slower_calls)}" if slower_calls else ""
    report_target(f"No call slower than scikit-learn's{exceptions}", not slower_calls)


def run_benchmark(data_directory, selected_names):
    arguments = {"data_directory": str(data_directory), "selected_names": selected_names}
    libraries = [*PEERS, "gramfit"]
    print_results({library: run_in_subprocess(measure_library, library=library, **arguments) for library in libraries})
