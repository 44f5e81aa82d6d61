"""The overhead of a call, on 150 rows."""

import timeit

from harness import create_estimator, print_table, report_target, run_in_subprocess
from sklearn.datasets import load_iris

CASES = [("SVC", "rbf"), ("SVC", "linear"), ("SVC", "poly"), ("SVR", "rbf"), ("SVR", "linear")]
CALLS_PER_REPEAT = 100


def measure_overhead(library, estimator_name, parameters):
    X, y = load_iris(return_X_y=True)
    if estimator_name == "SVR":
        y = X[:, 3]
        X = X[:, :3].copy()
    model = create_estimator(library, estimator_name, parameters).fit(X, y)
    calls = {"fit": lambda: model.fit(X, y), "predict": lambda: model.predict(X[:1])}
    return {
        method: min(timeit.repeat(call, number=CALLS_PER_REPEAT, repeat=10)) / CALLS_PER_REPEAT
        for method, call in calls.items()
    }


def run_benchmark(data_directory, selected_names):
    rows = []
    ratios = []
    for estimator_name, kernel in CASES:
        arguments = {"estimator_name": estimator_name, "parameters": {"kernel": kernel}}
        peer_seconds = run_in_subprocess(measure_overhead, library="scikit-learn", **arguments)
        gramfit_seconds = run_in_subprocess(measure_overhead, library="gramfit", **arguments)
        row = [f"{estimator_name}, {kernel}"]
        for method in ("fit", "predict"):
            ratios.append(peer_seconds[method] / gramfit_seconds[method])
            row += [f"{peer_seconds[method] * 1e6:.0f}", f"{gramfit_seconds[method] * 1e6:.0f}"]
        rows.append(row)
    header = ["Machine", "Fit: scikit-learn", "gramfit", "One row: scikit-learn", "gramfit"]
    print_table("Iris, 150 rows, in microseconds", header, rows)
    report_target("No slower than scikit-learn", min(ratios) >= 1)
