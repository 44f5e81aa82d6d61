"""Peak memory of a fit and a prediction. Linux only."""

import cases
import numpy as np
from compare import load_arrays, prepare_cases, warm_up_model
from harness import (
    MEGABYTE,
    create_estimator,
    print_table,
    read_memory_usage,
    report_target,
    reset_peak_memory,
    run_in_subprocess,
)

CASES = [*cases.HEADLINE_CASES, cases.CASES_BY_NAME["wide"]]
CACHE_MEGABYTES = 50


def measure_memory(path, estimator_name, parameters):
    """Return sizes in bytes. The peak is relative to an interpreter that has already run a small fit."""
    model = create_estimator("gramfit", estimator_name, parameters)
    warm_up_model(model, *load_arrays(path, np.float64)[:2])
    interpreter_bytes = read_memory_usage("VmRSS")
    reset_peak_memory()
    X, y, X_test, _ = load_arrays(path, np.float64)
    model.fit(X, y).predict(X_test)
    return {
        "interpreter": interpreter_bytes,
        "peak": read_memory_usage("VmHWM") - interpreter_bytes,
        "data": X.nbytes + X_test.nbytes + y.nbytes,
    }


def run_benchmark(data_directory, selected_names):
    rows = []
    is_met = True
    for case, _, arguments in prepare_cases(CASES, data_directory, selected_names):
        default = run_in_subprocess(measure_memory, **arguments)
        arguments["parameters"]["cache_size"] = CACHE_MEGABYTES
        limited = run_in_subprocess(measure_memory, **arguments)
        max_bytes = 3 * limited["data"] + CACHE_MEGABYTES * MEGABYTE
        is_met &= limited["peak"] <= max_bytes
        sizes = [limited["interpreter"], limited["data"], default["peak"], limited["peak"], max_bytes]
        rows.append([case.name, *(f"{size / MEGABYTE:.0f}" for size in sizes)])
    header = [
        "Case",
        "Interpreter",
        "Data",
        "Peak, defaults",
        f"Peak, `cache_size={CACHE_MEGABYTES}`",
        "3 × data + budget",
    ]
    print_table("Peak memory above the interpreter's, data included, in MB", header, rows)
    report_target("Within three times the data plus the budget", is_met)
