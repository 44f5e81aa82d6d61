"""Exact fits at scale: a million rows of a checkerboard, and Fashion-MNIST."""

import gzip
from pathlib import Path

import numpy as np
from harness import (
    LIBRARIES,
    MEGABYTE,
    PEERS,
    create_estimator,
    is_selected,
    measure_time,
    print_table,
    read_memory_usage,
    report_target,
    run_in_subprocess,
)

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
WARM_UP_ROWS = 3000


def generate_checkerboard(row_count, seed):
    X = np.random.default_rng(seed).uniform(0, 4, (row_count, 2))
    return X, X.astype(int).sum(axis=1) % 2


def load_fashion_mnist(split, dtype):
    images = gzip.decompress((FASHION_MNIST_DIRECTORY / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_MNIST_DIRECTORY / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    X = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return X / dtype(255), np.frombuffer(labels, np.uint8, offset=8)


def measure_fit(library, case_name):
    if case_name == "checkerboard":
        model = create_estimator(library, "SVC", {"C": 10, "gamma": 4})
        X, y = generate_checkerboard(10**6, seed=0)
        X_test, y_test = generate_checkerboard(10**4, seed=1)
    else:
        model = create_estimator(library, "SVC", {"C": 10})
        X, y = load_fashion_mnist("train", LIBRARIES[library].dtype)
        X_test, y_test = load_fashion_mnist("t10k", LIBRARIES[library].dtype)
    model.fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
    seconds = measure_time(lambda: model.fit(X, y))
    peak_megabytes = read_memory_usage("VmHWM") / MEGABYTE
    if library == "gramfit" and not model.certificate_.converged:
        raise RuntimeError(f"The fit did not converge: {model.certificate_}")
    return {"fit": seconds, "peak": peak_megabytes, "score": np.mean(model.predict(X_test) == y_test)}


def compare_fits(title, case_name, libraries):
    """Print a table with a row for each library, and return the results by library."""
    results = {library: run_in_subprocess(measure_fit, library=library, case_name=case_name) for library in libraries}
    rows = [
        [library, f"{result['fit']:.3g}", f"{result['peak']:.0f}", f"{result['score']:.4f}"]
        for library, result in results.items()
    ]
    print_table(title, ["Solver", "Fit, s", "Peak of the process, MB", "Test accuracy"], rows)
    return results


def run_benchmark(data_directory, selected_names):
    if is_selected("checkerboard", selected_names):
        results = compare_fits("Checkerboard, 1,000,000 × 2", "checkerboard", ["gramfit"])
        report_target("Peak memory under 600 MB", results["gramfit"]["peak"] < 600)
    if FASHION_MNIST_DIRECTORY.exists() and is_selected("fashion", selected_names):
        peer = PEERS[-1]  # oneDAL in float32 is the fastest peer on the smaller wide cases
        results = compare_fits("Fashion-MNIST, 60,000 × 784", "fashion", [peer, "gramfit"])
        ratio = results[peer]["fit"] / results["gramfit"]["fit"]
        report_target(f"{ratio:.1f}× the fastest peer; at least 2×", ratio >= 2)
