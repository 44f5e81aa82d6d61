"""Data shapes and parameters that the headline cases do not cover."""

import cases
from compare import compare_libraries


def run_benchmark(data_directory, selected_names):
    compare_libraries("Other shapes and settings", cases.EXTRA_CASES, data_directory, selected_names, with_avx2=True)
