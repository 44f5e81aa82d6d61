"""From a file to a tuned model and its report, as whole processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import ENVIRONMENT, is_selected, measure_best_time, print_table, report_target

# For each case: the file, its target column, and the maximum seconds.
CASES = {"penguins": ("messy/penguins.csv", "species", 4), "adult": ("tables/adult.csv.gz", "income", 60)}
BASELINE_SCRIPT = Path(__file__).with_name("grid_search_baseline.py")
BASELINE_FIT_COUNT = 180


def measure_gramfit(path, target, directory):
    """Return the seconds and the test accuracy."""
    command = [sys.executable, "-m", "gramfit", "fit", path, "--target", target, "--report", "report.html", "--json"]
    run_command = partial(subprocess.run, command, cwd=directory, env=ENVIRONMENT, capture_output=True, check=True)
    accuracy = json.loads(run_command().stdout)["test_score"]  # this also compiles
    return measure_best_time(run_command), accuracy


def measure_baseline(path, target, directory, timeout):
    """Return the seconds, the test accuracy (None after a timeout), and the number of completed fits."""
    command = [sys.executable, BASELINE_SCRIPT, path, target, Path(directory) / "peer.joblib"]
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            stdout, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # the process group includes its workers
            stdout, _ = process.communicate()
            return timeout, None, stdout.count("[CV] END")
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    return time.perf_counter() - start, float(stdout.split()[-1]), BASELINE_FIT_COUNT


def run_benchmark(data_directory, selected_names):
    rows = []
    checks = []
    for name, (relative_path, target, max_seconds) in CASES.items():
        if not is_selected(name, selected_names):
            continue
        path = (data_directory / relative_path).resolve()
        with tempfile.TemporaryDirectory() as directory:
            seconds, accuracy = measure_gramfit(path, target, directory)
            timeout = max(10.1 * seconds, 61)  # long enough to demonstrate the target ratio
            baseline_seconds, baseline_accuracy, fit_count = measure_baseline(path, target, directory, timeout)
        ratio = f"{baseline_seconds / seconds:.1f}×"
        if baseline_accuracy is None:
            ratio = f"over {ratio}"
            baseline_cells = [f"stopped at {baseline_seconds:.0f}, after {fit_count} of {BASELINE_FIT_COUNT} fits", "-"]
        else:
            baseline_cells = [f"{baseline_seconds:.2f}", f"{baseline_accuracy:.4f}"]
        rows.append([name, f"{seconds:.2f}", f"{accuracy:.4f}", *baseline_cells, ratio])
        checks.append((f"{name} takes {seconds:.2f} s; under {max_seconds} s", seconds < max_seconds))
        if name == "adult":
            checks.append((f"{name} has a test accuracy of {accuracy:.4f}; at least 0.85", accuracy >= 0.85))
        if baseline_seconds > 60:
            checks.append((f"{name} is {ratio} the baseline; at least 10×", baseline_seconds >= 10 * seconds))
    header = ["Case", "gramfit fit --report", "accuracy", "pandas and a 6 × 6 grid search", "accuracy", "Ratio"]
    print_table("From a file to a tuned model and its report: seconds for the whole process", header, rows)
    for description, is_met in checks:
        report_target(description, is_met)
