"""The Nyström models against scikit-learn's `Nystroem` with a linear model, and against the exact fit."""

import warnings
from collections import defaultdict
from functools import cache, partial

import cases
from harness import (
    MAX_REPEATS,
    MEGABYTE,
    REPEAT_BUDGET_SECONDS,
    is_selected,
    measure_time,
    print_table,
    read_memory_usage,
    report_target,
    reset_peak_memory,
    run_in_subprocess,
)
from sklearn.datasets import make_friedman1

# For each data set: the peer's n_components, and gramfit's values for the table of time against score.
# The peer needs 4 GB for a million rows of 500 features.
BASIS_SIZES = {
    "protein": (1000, [250, 1000, 2000]),
    "kin40k": (1000, [250, 1000, 2000]),
    "friedman": (500, [250, 1000]),
}
MAX_EXACT_ROWS = 50_000
# Landmarks are sampled at random, so gramfit's basis grows by these factors until it reaches the peer's score.
GROWTH_FACTORS = [1, 1.05, 1.1, 1.2, 1.5]


def load_dataset(name, data_directory):
    if name != "friedman":
        return cases.load_case(cases.CASES_BY_NAME[name], data_directory)
    X, y = map(cases.standardize, make_friedman1(1_100_000, noise=1, random_state=0))
    return X[:1_000_000], y[:1_000_000], X[1_000_000:], y[1_000_000:]


def create_model(estimator_name, basis_size, gamma):
    """Every model has C = α = 1 and ε = 0.1. `basis_size` is None for the exact SVR."""
    if estimator_name in ("Ridge", "LinearSVR", "SGDRegressor"):
        from sklearn import kernel_approximation, linear_model, pipeline, svm

        linear_factories = {
            "Ridge": partial(linear_model.Ridge, copy_X=False),
            "LinearSVR": partial(svm.LinearSVR, epsilon=0.1, random_state=0),
            "SGDRegressor": partial(linear_model.SGDRegressor, "epsilon_insensitive", alpha=1e-6, random_state=0),
        }
        feature_map = kernel_approximation.Nystroem(gamma=gamma, n_components=basis_size, random_state=0)
        return pipeline.make_pipeline(feature_map, linear_factories[estimator_name]())
    import gramfit

    parameters = {"n_components": basis_size} if basis_size else {}
    return getattr(gramfit, estimator_name)(gamma=gamma, **parameters)


def measure_fit(name, data_directory, estimator_name, basis_size, dtype="float64", max_rows=None):
    """Repeat as `measure_best_time` does, with a new model for each fit. The peak memory excludes the data."""
    warnings.simplefilter("ignore")
    X, y, X_test, y_test = (array.astype(dtype) for array in load_dataset(name, data_directory))
    X = X[:max_rows]
    y = y[:max_rows]
    warm_up_basis_size = 20 if basis_size else None
    create_model(estimator_name, warm_up_basis_size, gamma=0.1).fit(X[:10_000:5], y[:10_000:5])
    reset_peak_memory()
    initial_bytes = read_memory_usage("VmRSS")
    times = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_BUDGET_SECONDS:
        model = create_model(estimator_name, basis_size, gamma=1 / X.shape[1])
        times.append(measure_time(partial(model.fit, X, y)))
    return {
        "seconds": min(times),
        "peak_megabytes": (read_memory_usage("VmHWM") - initial_bytes) / MEGABYTE,
        "score": float(model.score(X_test, y_test)),
        "passes": model.certificate_.passes if estimator_name.startswith("Nystroem") else None,
    }


def format_result(result):
    return [f"{result['score']:.4f}", f"{result['seconds']:.2f}", f"{result['peak_megabytes']:,.0f}"]


def run_benchmark(data_directory, selected_names):
    @cache
    def get_result(name, estimator_name, basis_size, **options):
        arguments = {"name": name, "estimator_name": estimator_name, "basis_size": basis_size, **options}
        return run_in_subprocess(measure_fit, data_directory=str(data_directory), **arguments)

    comparison_rows = []
    curve_rows = []
    ratios_by_label = defaultdict(list)
    for name, (peer_basis_size, curve_basis_sizes) in BASIS_SIZES.items():
        if not is_selected(name, selected_names):
            continue
        # LIBLINEAR would need another 8 GB to copy the features of a million rows.
        svr_peer = "SGDRegressor" if name == "friedman" else "LinearSVR"
        comparisons = [
            ("Ridge", "float64", "NystroemRidge"),
            ("Ridge", "float32", "NystroemRidge"),
            (svr_peer, "float64", "NystroemSVR"),
        ]
        for peer, dtype, estimator_name in comparisons:
            peer_result = get_result(name, peer, peer_basis_size, dtype=dtype)
            ratio = 0.0
            for factor in GROWTH_FACTORS:
                basis_size = round(peer_basis_size * factor)
                result = get_result(name, estimator_name, basis_size)
                if result["score"] >= peer_result["score"]:
                    ratio = peer_result["seconds"] / result["seconds"]
                    break
            ratios_by_label[f"{estimator_name}, peer in {dtype}"].append(ratio)
            peer_cells = [f"{peer}, {dtype}", str(peer_basis_size), *format_result(peer_result)]
            gramfit_cells = [estimator_name, str(basis_size), *format_result(result)]
            comparison_rows.append(
                [name, *peer_cells, *gramfit_cells, f"{ratio:.1f}" if ratio else "score not reached"]
            )
        for estimator_name in ("NystroemRidge", "NystroemSVR"):
            for basis_size in curve_basis_sizes:
                result = get_result(name, estimator_name, basis_size)
                curve_rows.append(
                    [name, estimator_name, str(basis_size), *format_result(result), str(result["passes"])]
                )
        exact_result = get_result(name, "SVR", None, max_rows=MAX_EXACT_ROWS)
        exact_label = f"SVR, first {MAX_EXACT_ROWS:,} rows" if name == "friedman" else "SVR"
        curve_rows.append([name, exact_label, "exact", *format_result(exact_result), ""])
    result_header = ["Basis", "R²", "Seconds", "Peak MB"]
    header = ["Data", "Nystroem with", *result_header, "gramfit", *result_header, "Ratio"]
    print_table("Nyström models: the time to reach scikit-learn's test score", header, comparison_rows)
    for label, ratios in ratios_by_label.items():
        report_target(f"{label}: {min(ratios):.1f} to {max(ratios):.1f} times as fast, target 3", min(ratios) >= 3)
    print_table("Nyström models: time against score", ["Data", "Model", *result_header, "Passes"], curve_rows)
