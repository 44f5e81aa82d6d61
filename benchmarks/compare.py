"""Fit and prediction times of one estimator in each library."""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import cases
import numpy as np
from harness import (
    AVX2_ENVIRONMENT,
    LIBRARIES,
    PEERS,
    create_estimator,
    format_shape,
    has_avx512,
    is_selected,
    measure_best_time,
    print_table,
    run_in_subprocess,
)
from scipy import sparse

MAX_WARM_UP_ROWS = 1500


def prepare_cases(case_list, data_directory, selected_names):
    """Write each selected case to a temporary file. Yield it with its formatted shape and its subprocess arguments."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "case.npz"
        for case in case_list:
            if is_selected(case.name, selected_names):
                X, y, X_test, y_test = cases.load_case(case, data_directory)
                np.savez(path, X, y, X_test, y_test)
                arguments = {
                    "path": str(path),
                    "estimator_name": case.estimator_name,
                    "parameters": dict(case.parameters),
                }
                yield case, format_shape(X.shape), arguments


def load_arrays(path, dtype):
    X, y, X_test, y_test = np.load(path).values()
    return X.astype(dtype, copy=False), y, X_test.astype(dtype, copy=False), y_test


def warm_up_model(model, X, y):
    step = len(y) // MAX_WARM_UP_ROWS + 1
    model.fit(X[::step], y[::step]).predict(X[::step])


def measure_estimator(library, path, estimator_name, parameters, is_sparse, timeout=0):
    X, y, X_test, y_test = load_arrays(path, LIBRARIES[library].dtype)
    if is_sparse:
        X = sparse.csr_matrix(X)
        X_test = sparse.csr_matrix(X_test)
    model = create_estimator(library, estimator_name, parameters)
    warm_up_model(model, X, y)
    fit_seconds = measure_best_time(lambda: model.fit(X, y), timeout)
    predict_seconds = measure_best_time(lambda: model.predict(X_test))
    if library == "gramfit" and not model.certificate_.converged:
        raise RuntimeError(f"The fit did not converge: {model.certificate_}")
    # One-class estimators have no score, so they report the fraction of inliers.
    score = model.score(X_test, y_test) if hasattr(model, "score") else np.mean(model.predict(X_test) > 0)
    return {"fit": fit_seconds, "predict": predict_seconds, "score": score}


def format_seconds(result, method):
    if result is None:
        return ""
    prefix = "over " if result.get("timed_out") else ""
    return f"{prefix}{result[method]:.3g}"


def print_comparison(title, method, results_by_case, gramfit_labels):
    """Print the table for `method`, and return the fastest peer's time over gramfit's for each case."""
    if not results_by_case:
        return []
    # Predictions are compared at the same precision.
    peers = [peer for peer in PEERS if method == "fit" or LIBRARIES[peer].dtype is np.float64]
    peers = [peer for peer in peers if any(peer in results for results in results_by_case.values())]
    rows = []
    ratios = {label: [] for label in gramfit_labels}
    for (name, shape), results in results_by_case.items():
        fastest = min((results[peer] for peer in peers if peer in results), key=lambda result: result[method])
        row = [name, shape, *(format_seconds(results.get(library), method) for library in [*peers, "gramfit"])]
        for label in gramfit_labels:
            ratio = fastest[method] / results[label][method]
            ratios[label].append(ratio)
            row.append(f"{ratio:.1f}")
        rows.append([*row, f"{results['gramfit']['score']:.4f} / {fastest['score']:.4f}"])
    time_header = ["Training shape", *peers, "gramfit"]
    ratio_header = [label.replace("gramfit", "Ratio") for label in gramfit_labels]
    means = [f"**{geometric_mean(ratios[label]):.1f}**" for label in gramfit_labels]
    rows.append(["Geometric mean", *[""] * len(time_header), *means, ""])
    header = ["Case", *time_header, *ratio_header, "Score: ours / fastest peer's"]
    print_table(f"{title}: {method}, in seconds", header, rows)
    return ratios["gramfit"]


def compare_libraries(
    title, case_list, data_directory, selected_names, methods=("fit", "predict"), with_avx2=False, timeout=0
):
    """Print a table for each method, and return the ratios by method. A peer's fit stops after `timeout` seconds."""
    gramfit_environments = {"gramfit": {}}
    if with_avx2 and has_avx512():
        gramfit_environments["gramfit, AVX2"] = AVX2_ENVIRONMENT
    results_by_case = {}
    for case, shape, arguments in prepare_cases(case_list, data_directory, selected_names):
        print(f"Timing {case.name}", file=sys.stderr)
        arguments["is_sparse"] = case.is_sparse
        results = {}
        for peer in PEERS:
            if is_selected(peer, case.peers):
                result = run_in_subprocess(measure_estimator, library=peer, timeout=timeout, **arguments)
                results[peer] = result or {"fit": timeout, "score": np.nan, "timed_out": True}
        for label, environment in gramfit_environments.items():
            results[label] = run_in_subprocess(measure_estimator, environment, library="gramfit", **arguments)
        results_by_case[case.name, shape] = results
    return {method: print_comparison(title, method, results_by_case, list(gramfit_environments)) for method in methods}
