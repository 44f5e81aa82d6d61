"""Least squares against scikit-learn and oneDAL: speed, accuracy on NIST's problems, and kernel ridge regression."""

import importlib
import timeit
import tracemalloc
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from harness import (
    AVX2_ENVIRONMENT,
    HAS_ONEDAL,
    MEGABYTE,
    has_avx512,
    is_selected,
    measure_best_time,
    print_table,
    report_target,
    run_in_subprocess,
)

SHAPES = [(2_000_000, 20), (500_000, 100), (50_000, 1000)]
NIST_PROBLEMS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Longley", "Filip", *(f"Wampler{i}" for i in range(1, 6))]
INPUT_VARIANTS = ["data frame", "no noise", "a column twice", "nearly dependent"]
MODEL_CLASSES = {
    "scikit-learn": ("sklearn.linear_model", "LinearRegression"),
    "oneDAL": ("sklearnex.linear_model", "LinearRegression"),
    "gramfit": ("gramfit", "LinearNeuron"),
}
LINEAR_PEERS = ["scikit-learn", "oneDAL"] if HAS_ONEDAL else ["scikit-learn"]
LINEAR_LIBRARIES = [*LINEAR_PEERS, "gramfit"]


def create_linear_model(library, **parameters):
    module_name, class_name = MODEL_CLASSES[library]
    return getattr(importlib.import_module(module_name), class_name)(**parameters)


def measure_linear_fit(library, row_count, feature_count, variant=""):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, feature_count))
    if variant == "a column twice":
        X[:, 1] = X[:, 0]
    elif variant == "nearly dependent":
        X = X[:, :1] + 1e-5 * X
    y = X @ rng.standard_normal(feature_count)
    if variant != "no noise":
        y += rng.standard_normal(row_count)
    if variant == "data frame":
        import pandas

        X = pandas.DataFrame(np.asfortranarray(X))
    model = create_linear_model(library)
    if row_count < 1000:
        return {"seconds": min(timeit.repeat(lambda: model.fit(X, y), number=10, repeat=100)) / 10}
    model.fit(X[: 2 * feature_count], y[: 2 * feature_count])
    seconds = measure_best_time(lambda: model.fit(X, y))
    result = {"seconds": seconds, "mse": np.mean((model.predict(X) - y) ** 2)}
    if library == "gramfit":
        tracemalloc.start()
        result["passes"] = model.fit(X, y).certificate_.passes
        result["peak_bytes"] = tracemalloc.get_traced_memory()[1]
    return result


def measure_libraries(**arguments):
    return {
        library: run_in_subprocess(measure_linear_fit, library=library, **arguments) for library in LINEAR_LIBRARIES
    }


def count_correct_digits(actual_values, certified_values):
    """Return the digits of the least accurate value, up to the 15 certified. For a zero, count decimal places."""
    max_error = max(
        abs(Fraction(actual) - certified) / (abs(certified) or 1)
        for actual, certified in zip(actual_values, certified_values, strict=True)
    )
    return max(0.0, -np.log10(max(float(max_error), 1e-15)))


def solve_exactly(X, y, fit_intercept):
    """Solve the normal equations by Gauss–Jordan elimination in rational arithmetic. The intercept comes first."""
    columns = [np.ones(len(y)), X, y] if fit_intercept else [X, y]
    rational_columns = np.frompyfunc(Fraction, 1, 1)(np.column_stack(columns))
    augmented = rational_columns[:, :-1].T @ rational_columns
    for j in range(len(augmented)):
        pivot_row = augmented[j] / augmented[j, j]
        augmented -= np.outer(augmented[:, j], pivot_row)
        augmented[j] = pivot_row
    return augmented[:, -1]


def measure_nist_digits(library, directory):
    """Return, for each problem, the correct digits of the coefficients, and for gramfit of the standard errors."""
    digits = {}
    for name in NIST_PROBLEMS:
        lines = Path(directory, f"{name}.dat").read_text().splitlines()
        certified_rows = [line.split() for line in lines[30:55] if line.strip().startswith("B")]
        certified_coefficients = [Fraction(row[1]) for row in certified_rows]
        certified_errors = [Fraction(row[2]) for row in certified_rows]
        fit_intercept = not name.startswith("NoInt")
        values = np.loadtxt(lines[60:])
        y = values[:, 0]
        X = values[:, 1:]
        if name != "Longley":  # the others are polynomials in one variable
            degree = len(certified_rows) - 1 if fit_intercept else len(certified_rows)
            X = X ** np.arange(1, degree + 1)
        if library == "exact":
            coefficients = solve_exactly(X, y, fit_intercept)
        else:
            model = create_linear_model(library, fit_intercept=fit_intercept).fit(X, y)
            coefficients = model.coef_.tolist()
            if fit_intercept:
                coefficients.insert(0, float(model.intercept_))
        digits[name] = {"coefficients": count_correct_digits(coefficients, certified_coefficients)}
        if library == "gramfit":
            digits[name]["standard_errors"] = count_correct_digits(model.statistics().standard_errors, certified_errors)
    return digits


def measure_kernel_ridge(library, path, alpha):
    values = np.loadtxt(path, delimiter=",", skiprows=1)
    values = np.random.default_rng(0).permutation(values)[:12_000]
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    X = values[:, :-1].copy()
    y = values[:, -1].copy()
    module = importlib.import_module("gramfit" if library == "gramfit" else "sklearn.kernel_ridge")
    model = module.KernelRidge(alpha, kernel="rbf", gamma=1 / X.shape[1]).fit(X[:3000], y[:3000])
    seconds = measure_best_time(lambda: model.fit(X[:10_000], y[:10_000]))
    return {"seconds": seconds, "score": model.score(X[10_000:], y[10_000:])}


def compare_large_fits():
    rows = []
    ratios = {peer: [] for peer in LINEAR_PEERS}
    for row_count, feature_count in SHAPES:
        shape = {"row_count": row_count, "feature_count": feature_count}
        results = measure_libraries(**shape)
        if has_avx512():
            results["gramfit, AVX2"] = run_in_subprocess(
                measure_linear_fit, AVX2_ENVIRONMENT, library="gramfit", **shape
            )
        gramfit_result = results["gramfit"]
        assert all(abs(result["mse"] / gramfit_result["mse"] - 1) < 1e-9 for result in results.values())
        row = [f"{row_count:,} × {feature_count:,}", *(f"{result['seconds']:.3f}" for result in results.values())]
        for peer in LINEAR_PEERS:
            ratio = results[peer]["seconds"] / gramfit_result["seconds"]
            ratios[peer].append(ratio)
            row.append(f"{ratio:.1f}")
        memory = f"{gramfit_result['peak_bytes'] / MEGABYTE:.0f} of {8 * row_count * feature_count / MEGABYTE:.0f}"
        rows.append([*row, str(gramfit_result["passes"]), memory])
    header = ["Shape", *results, *(f"× {peer}" for peer in LINEAR_PEERS), "Passes", "MB beside X"]
    print_table("Linear fit, in seconds", header, rows)
    mean_ratio = geometric_mean(ratios["scikit-learn"])
    report_target(f"{mean_ratio:.1f} times scikit-learn as a geometric mean; the target is 8", mean_ratio >= 8)
    if HAS_ONEDAL:
        min_ratio = min(ratios["oneDAL"])
        report_target(
            f"At least {min_ratio:.1f} times oneDAL on each shape; the target is 1, and the aim 2", min_ratio > 1
        )


def compare_input_variants():
    rows = []
    for variant in INPUT_VARIANTS:
        results = measure_libraries(row_count=300_000, feature_count=50, variant=variant)
        times = [f"{result['seconds']:.3f}" for result in results.values()]
        rows.append([variant, *times, str(results["gramfit"]["passes"])])
    print_table("Linear fit of other input, 300,000 × 50, in seconds", ["Input", *LINEAR_LIBRARIES, "Passes"], rows)


def compare_small_fits():
    results = measure_libraries(row_count=200, feature_count=5)
    row = [f"{result['seconds'] * 1e6:.0f}" for result in results.values()]
    print_table("Linear fit of 200 × 5, in microseconds", LINEAR_LIBRARIES, [row])
    report_target("No slower than scikit-learn", results["gramfit"]["seconds"] <= results["scikit-learn"]["seconds"])


def compare_nist_accuracy(data_directory):
    digits = {}
    rows = []
    for library in [*LINEAR_LIBRARIES, "exact"]:
        digits[library] = run_in_subprocess(
            measure_nist_digits, library=library, directory=str(data_directory / "nist")
        )
        label = "Exact solution of the float64 input" if library == "exact" else library
        rows.append([label, *(f"{digits[library][name]['coefficients']:.1f}" for name in NIST_PROBLEMS)])
    error_cells = [f"{digits['gramfit'][name]['standard_errors']:.1f}" for name in NIST_PROBLEMS]
    rows.append(["gramfit's standard errors", *error_cells])
    print_table("Correct digits of the worst coefficient on NIST's problems", ["", *NIST_PROBLEMS], rows)
    lost_digits = max(
        digits["exact"][name]["coefficients"] - digits["gramfit"][name]["coefficients"] for name in NIST_PROBLEMS
    )
    report_target(f"At most {lost_digits:.1f} digits fewer than the exact solution; the target is 1", lost_digits <= 1)


def compare_kernel_ridge(data_directory):
    rows = []
    ratios = []
    for name, alpha in [("kin40k", 0.01), ("california", 1.0)]:
        arguments = {"path": str(data_directory / "tables" / f"{name}.csv.gz"), "alpha": alpha}
        peer_result = run_in_subprocess(measure_kernel_ridge, library="scikit-learn", **arguments)
        result = run_in_subprocess(measure_kernel_ridge, library="gramfit", **arguments)
        ratio = peer_result["seconds"] / result["seconds"]
        ratios.append(ratio)
        times = [f"{peer_result['seconds']:.2f}", f"{result['seconds']:.2f}", f"{ratio:.1f}"]
        rows.append([name, f"{alpha:g}", *times, f"{peer_result['score']:.4f}", f"{result['score']:.4f}"])
    header = ["Data", "alpha", "scikit-learn", "gramfit", "Ratio", "Test R²: scikit-learn (no intercept)", "gramfit"]
    print_table("Kernel ridge regression on 10,000 rows, in seconds", header, rows)
    report_target(f"At least {min(ratios):.1f} times scikit-learn; the target is 2", min(ratios) >= 2)


def run_benchmark(data_directory, selected_names):
    comparisons = {
        "speed": compare_large_fits,
        "input": compare_input_variants,
        "small": compare_small_fits,
        "nist": partial(compare_nist_accuracy, data_directory),
        "kernel": partial(compare_kernel_ridge, data_directory),
    }
    for name, run_comparison in comparisons.items():
        if is_selected(name, selected_names):
            run_comparison()
