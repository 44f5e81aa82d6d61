"""A time profile of the most expensive fits, and the fraction of BLAS's peak GEMM rate that they reach."""

import time
from collections import Counter

import cases
import numpy as np
from compare import load_arrays, prepare_cases, warm_up_model
from harness import create_estimator, measure_best_time, measure_time, print_table, run_in_subprocess
from threadpoolctl import threadpool_limits

CASES = [cases.CASES_BY_NAME[name] for name in ("w8a", "covertype", "protein")]
CATEGORIES = ("float32", "float64", "SMO", "cache")
GEMM_SIZE = 2000


def measure_gemm_rate(dtype):
    """Return the multiply-adds per second on one thread."""
    A, B = np.ones((2, GEMM_SIZE, GEMM_SIZE), dtype)
    with threadpool_limits(1):
        return GEMM_SIZE**3 / measure_best_time(lambda: A @ B)


def profile_fit(path, estimator_name, parameters):
    """Return the seconds of a single-threaded fit by category, and the seconds that GEMM needs for its products."""
    from gramfit.backends.cpu import decomposition, kernel_cache, sparse_layout

    seconds_by_category = Counter()
    multiply_adds_by_dtype = Counter()

    def install_timer(module, function_name, get_category):
        function = getattr(module, function_name)

        def call_with_timer(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            elapsed = time.perf_counter() - start
            seconds_by_category[get_category(*arguments)] += elapsed
            return result

        setattr(module, function_name, call_with_timer)

    def record_multiply_adds(constants, rows, columns, scratch, *_):
        """Count the multiply-adds of a call to `_evaluate_panels`, and return its dtype as the category."""
        *_, row_indices = rows
        column_starts, *_, column_indices = columns
        nonzero_count = int((column_starts[column_indices + 1] - column_starts[column_indices]).sum())
        multiply_adds_by_dtype[scratch.dtype.name] += len(row_indices) * nonzero_count
        return scratch.dtype.name

    X, y, _, _ = load_arrays(path, np.float64)
    model = create_estimator("gramfit", estimator_name, parameters | {"n_jobs": 1})
    warm_up_model(model, X, y)
    model.fit(X, y)
    install_timer(sparse_layout, "_evaluate_panels", record_multiply_adds)
    install_timer(decomposition, "solve_working_set", lambda *_: "SMO")
    for function_name in ("_gather_cached_rows", "_copy_by_symmetry", "_add_cached_rows"):
        install_timer(kernel_cache, function_name, lambda *_: "cache")
    total_seconds = measure_time(lambda: model.fit(X, y))
    gemm_seconds = sum(count / measure_gemm_rate(dtype) for dtype, count in multiply_adds_by_dtype.items())
    return {
        "total": total_seconds,
        "gemm": gemm_seconds,
        "gemm_rate": measure_gemm_rate("float32"),
        **seconds_by_category,
    }


def run_benchmark(data_directory, selected_names):
    rows = []
    for case, _, arguments in prepare_cases(CASES, data_directory, selected_names):
        profile = run_in_subprocess(profile_fit, **arguments)
        category_fractions = [profile.get(category, 0) / profile["total"] for category in CATEGORIES]
        fractions = [profile["gemm"] / profile["total"], *category_fractions, 1 - sum(category_fractions)]
        gigaflops = 2e-9 * profile["gemm_rate"]
        rows.append(
            [case.name, f"{profile['total']:.2f}", f"{gigaflops:.0f}", *(f"{fraction:.0%}" for fraction in fractions)]
        )
    header = ["Case", "Fit, s", "GEMM peak, GFLOP/s", "Share of the peak", "Time: float32 kernel values"]
    print_table("One thread", [*header, "float64 check", "SMO steps", "Row cache", "The rest"], rows)
