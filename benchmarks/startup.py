"""Compilation and start-up time."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
from compare import load_arrays, prepare_cases
from harness import create_estimator, measure_time, print_table, report_target, run_in_subprocess

CASES = [cases.CASES_BY_NAME[name] for name in ("usps", "magic", "cod-rna, linear")]


def measure_first_call(path, estimator_name, parameters):
    """Return the seconds in Numba's compiler, and in total, for a process's first fit and prediction."""
    from numba.core import event

    X, y, X_test, _ = load_arrays(path, np.float64)
    model = create_estimator("gramfit", estimator_name, parameters)
    compile_times = []
    start = time.perf_counter()
    with event.install_timer("numba:compile", compile_times.append):
        model.fit(X, y).predict(X_test)
    return {"compile": sum(compile_times), "total": time.perf_counter() - start}


def measure_help_time():
    command = [Path(sys.executable).with_name("gramfit"), "--help"]
    return min(measure_time(lambda: subprocess.run(command, capture_output=True, check=True)) for _ in range(5))


def run_benchmark(data_directory, selected_names):
    rows = []
    is_met = True
    for case, _, arguments in prepare_cases(CASES, data_directory, selected_names):
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = {"NUMBA_CACHE_DIR": cache_directory}
            cold = run_in_subprocess(measure_first_call, environment, **arguments)
            warm = run_in_subprocess(measure_first_call, environment, **arguments)
        is_met &= cold["compile"] < 6 and warm["compile"] == 0
        times = [cold["compile"], cold["total"], warm["compile"], warm["total"]]
        rows.append([case.name, *(f"{seconds:.2f}" for seconds in times)])
    header = ["Case", "First ever: compiling", "in all", "Next process: compiling", "in all"]
    print_table("First fit and prediction of a process, in seconds", header, rows)
    report_target("Compilation under 6 s, and none afterwards", is_met)
    help_seconds = measure_help_time()
    report_target(f"`gramfit --help` takes {help_seconds:.2f} s; under 0.3 s", help_seconds < 0.3)
