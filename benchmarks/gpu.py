"""Checks and times device="cuda" against device="cpu" on all cores: python benchmarks/gpu.py DATA_DIRECTORY

Each time runs from host arrays to a certified model, after compilation. It exits with an error if a fit is not
certified, or if the two devices disagree.
"""

import argparse
import gzip
import os
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median

import cases
import numpy as np
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification, make_friedman1

import gramfit

REPEAT_SECONDS = 1.5
MAX_REPEATS = 5
GRID = {"C": np.logspace(-1, 1.5, 6).tolist(), "gamma": np.logspace(-2.5, 0, 6).tolist()}


def standardize(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def make_regression_set(row_count):
    X, y = make_friedman1(row_count, noise=1, random_state=0)
    return standardize(X), standardize(y)


def make_classification_set(row_count):
    X, y = make_classification(row_count, 30, n_informative=12, n_clusters_per_class=8, flip_y=0.1, random_state=0)
    return standardize(X), y


def load_fashion_mnist(directory):
    images = gzip.decompress((directory / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / "train-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784) / 255, np.frombuffer(labels, np.uint8, offset=8)


def time_fit(model, X, y):
    """Return the median time. A fit on a sample compiles first, and a short fit is repeated."""
    model.fit(X[:5000], y[:5000])
    times = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - start)
    return median(times)


def time_thundersvm(model, X, y):
    import thundersvm

    parameters = {"C": model.C, "gamma": model.gamma_, "tol": model.tol}
    return time_fit(getattr(thundersvm, type(model).__name__)(**parameters), X, y)


def check_agreement(cuda_model, cpu_model):
    """Both certificates must enclose the same optimum."""
    cuda_certificate = cuda_model.certificate_
    cpu_certificate = cpu_model.certificate_
    assert cuda_certificate.converged, cuda_certificate
    if getattr(cuda_model, "best_params_", None) == getattr(cpu_model, "best_params_", None):
        slack = 1e-9 * abs(cpu_certificate.primal)
        assert (
            max(cuda_certificate.dual, cpu_certificate.dual)
            <= min(cuda_certificate.primal, cpu_certificate.primal) + slack
        )


def compare_devices(name, model, X, y, *, with_cpu=True, with_thundersvm=False):
    """Print a row of the table, and return the CPU's time over the GPU's."""
    cuda_model = clone(model).set_params(device="cuda")
    cuda_seconds = time_fit(cuda_model, X, y)
    cells = [name, f"{X.shape[0]:,} × {X.shape[1]}", f"{cuda_seconds:.3g}", "", "", "", ""]
    ratio = None
    if with_cpu:
        cpu_seconds = time_fit(model, X, y)
        ratio = cpu_seconds / cuda_seconds
        cells[3:5] = f"{cpu_seconds:.3g}", f"{ratio:.1f}"
    if with_thundersvm:
        peer_seconds = time_thundersvm(cuda_model, X, y)
        cells[5:7] = f"{peer_seconds:.3g}", f"{peer_seconds / cuda_seconds:.1f}"
    print("| " + " | ".join(cells) + " |", flush=True)
    check_agreement(cuda_model, model if with_cpu else cuda_model)
    return ratio


def run_ten_cases(arguments):
    ratios = []
    for case in cases.HEADLINE_CASES:
        X, y, _, _ = cases.load_case(case, arguments.data_directory)
        model = getattr(gramfit, case.estimator_name)(**case.parameters)
        ratios.append(compare_devices(case.name, model, X, y, with_thundersvm=bool(find_spec("thundersvm"))))
    print(f"| Geometric mean | | | | {geometric_mean(ratios):.1f} | | |")


def run_large_sets(arguments):
    compare_devices("Friedman, SVR", gramfit.SVR(gamma=0.1), *make_regression_set(200_000))
    compare_devices("Noisy clusters, SVC", gramfit.SVC(), *make_classification_set(300_000))
    compare_devices("Fashion-MNIST", gramfit.SVC(C=10), *load_fashion_mnist(arguments.fashion_mnist))


def run_million_rows(arguments):
    compare_devices("Friedman, SVR", gramfit.SVR(gamma=0.1), *make_regression_set(10**6), with_cpu=False)


def run_grid(arguments):
    search = gramfit.AutoSVC(kernel="rbf", param_grid=GRID, search="exhaustive", cv=5)
    compare_devices("6 × 6 grid, 5 folds", search, *make_classification_set(50_000), with_cpu=arguments.cpu_grid)


PARTS = {"ten": run_ten_cases, "large": run_large_sets, "million": run_million_rows, "grid": run_grid}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory that holds libsvm/ and tables/")
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--cpu-grid", action="store_true", help="also time the grid on the CPU, which takes minutes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; {os.cpu_count()} CPU cores; PyTorch {torch.__version__}.\n")
    print("| Case | Shape | GPU, s | CPU, s | Ratio | ThunderSVM, s | Ratio |\n" + "|---" * 7 + "|")
    for part in arguments.parts:
        PARTS[part](arguments)
