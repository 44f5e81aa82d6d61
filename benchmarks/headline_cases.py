"""The ten headline cases."""

from statistics import geometric_mean

import cases
from compare import compare_libraries
from harness import report_target


def run_benchmark(data_directory, selected_names):
    ratios = compare_libraries("Ten cases", cases.HEADLINE_CASES, data_directory, selected_names, with_avx2=True)
    if fit_ratios := ratios["fit"]:
        is_met = geometric_mean(fit_ratios) >= 8 and min(fit_ratios) >= 2
        report_target("Fit, at least 8× on average and 2× on each", is_met)
        report_target("Predict, at least 4× on average", geometric_mean(ratios["predict"]) >= 4)
