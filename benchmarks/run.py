"""Compare gramfit with peer libraries, and print the tables of docs/benchmarks.md."""

import argparse
import os
import platform
from importlib import import_module, metadata
from pathlib import Path

from harness import HAS_ONEDAL, get_cpu_name

# Each module defines run_benchmark(data_directory, selected_names).
PART_MODULES = {
    "ten": "headline_cases",
    "others": "extra_cases",
    "small": "call_overhead",
    "start": "startup",
    "memory": "memory",
    "family": "svm_variants",
    "libsvm": "libsvm",
    "neuron": "least_squares",
    "tuning": "tuning",
    "risk": "error_estimation",
    "tables": "csv_reading",
    "report": "end_to_end",
    "million": "large_datasets",
    "nystroem": "nystroem",
    "cluster": "cluster",
    "stream": "streaming",
    "sweep": "parameter_sweep",
    "calls": "api_calls",
    "peak": "fit_profile",
}


def print_environment():
    peer_packages = ["scikit-learn", "scikit-learn-intelex"] if HAS_ONEDAL else ["scikit-learn"]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ["gramfit", *peer_packages, "numpy", "numba"])
    print(f"{get_cpu_name()}; {os.cpu_count()} cores; Python {platform.python_version()}, {versions}.")
    if not HAS_ONEDAL:
        print("oneDAL is not installed, so the ratios are against scikit-learn alone: pip install '.[bench]'")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory that contains libsvm/ and tables/")
    parser.add_argument("--parts", nargs="+", choices=PART_MODULES, default=list(PART_MODULES))
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run only the cases with these names")
    arguments = parser.parse_args()
    print_environment()
    for part in arguments.parts:
        import_module(PART_MODULES[part]).run_benchmark(arguments.data_directory, arguments.only)


if __name__ == "__main__":
    main()
