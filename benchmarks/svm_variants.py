"""The ν and one-class SVMs, polynomial and linear kernels, probabilities and sparse input."""

import warnings
from dataclasses import replace
from statistics import geometric_mean

import cases
import numpy as np
from compare import compare_libraries, load_arrays, prepare_cases
from harness import measure_best_time, print_table, report_target, run_in_subprocess

SCIKIT_LEARN_ONLY = ("scikit-learn",)
TIMEOUT_SECONDS = 15  # some peers take many minutes on sparse input or a linear kernel


def create_variant(name, label, **changes):
    """Return a copy of the headline case `name`, with `changes` to its fields."""
    return replace(cases.CASES_BY_NAME[name], name=f"{name}, {label}", **changes)


CUBIC = {"kernel": "poly", "coef0": 1}
ESTIMATOR_CASES = [
    create_variant("magic", "NuSVC", estimator_name="NuSVC", parameters={"nu": 0.35}),
    create_variant("ijcnn1", "NuSVC", estimator_name="NuSVC", parameters={"nu": 0.1}),
    create_variant("california", "NuSVR", estimator_name="NuSVR", parameters={}),
    *(
        create_variant(name, "one-class", estimator_name="OneClassSVM", parameters={"nu": 0.1}, peers=SCIKIT_LEARN_ONLY)
        for name in ("magic", "ijcnn1", "california")
    ),
    create_variant("magic", "cubic", parameters=CUBIC),
    create_variant("ijcnn1", "cubic", parameters=CUBIC),
    create_variant("california", "quadratic", parameters=CUBIC | {"degree": 2}),
]
PROBABILITY_CASES = [
    create_variant(name, "probabilities", parameters={"C": 10, "probability": True}, peers=SCIKIT_LEARN_ONLY)
    for name in ("magic", "ijcnn1")
]
SPARSE_CASES = [
    create_variant("a9a", "sparse", is_sparse=True),
    create_variant("w8a", "sparse", is_sparse=True),
    cases.Case("reuters, sparse", "libsvm/reuters.gz", {"C": 10}, standardize=False, is_sparse=True),
]
LINEAR_CASES = [
    create_variant(name, "linear", parameters={"kernel": "linear"}, is_sparse=name != "cod-rna")
    for name in ("a9a", "w8a", "cod-rna")
]


def measure_linear_fit(solver, path, is_sparse):
    from scipy import sparse
    from sklearn import svm

    import gramfit

    X, y, X_test, y_test = load_arrays(path, np.float64)
    if is_sparse:
        X = sparse.csr_matrix(X)
    if solver == "gramfit":
        model = gramfit.SVC(kernel="linear").fit(X[::10], y[::10])  # compiles
    elif solver == "SVC":
        model = svm.SVC(kernel="linear", cache_size=2000)
    else:
        model = svm.LinearSVC(loss="hinge", random_state=0)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        seconds = measure_best_time(lambda: model.fit(X, y), TIMEOUT_SECONDS)
    weights = model.coef_.toarray()[0] if sparse.issparse(model.coef_) else model.coef_[0]
    signs = np.where(y == y.max(), 1, -1)
    objective = weights @ weights / 2 + np.maximum(1 - signs * model.decision_function(X), 0).sum()
    return {
        "fit": seconds,
        "objective": objective,
        "converged": not caught_warnings,
        "score": model.score(X_test, y_test),
    }


def compare_linear_solvers(data_directory, selected_names):
    timeout_result = {"fit": TIMEOUT_SECONDS, "converged": False, "objective": np.nan}
    rows = []
    svc_ratios = []
    for case, shape, arguments in prepare_cases(LINEAR_CASES, data_directory, selected_names):
        results = {}
        for solver in ("SVC", "LinearSVC", "gramfit"):
            result = run_in_subprocess(
                measure_linear_fit, solver=solver, path=arguments["path"], is_sparse=case.is_sparse
            )
            results[solver] = result or timeout_result
        svc_ratio = results["SVC"]["fit"] / results["gramfit"]["fit"]
        linear_svc_ratio = results["LinearSVC"]["fit"] / results["gramfit"]["fit"]
        svc_ratios.append(svc_ratio)
        times = [f"{result['fit']:.3g}{'' if result['converged'] else '*'}" for result in results.values()]
        objectives = " / ".join(f"{result['objective']:.2f}" for result in results.values())
        rows.append([case.name, shape, *times, f"{svc_ratio:.0f}", f"{linear_svc_ratio:.2f}", objectives])
    if rows:
        header = ["Case", "Training shape", "SVC", "LinearSVC", "gramfit", "Ratio to SVC", "Ratio to LinearSVC"]
        print_table(
            "Linear kernel: fit, in seconds (* stopped short of its tolerance, so the ratio is a lower bound)",
            [*header, "Objectives, in that order"],
            rows,
        )
        report_target("At least 20× SVC on each", min(svc_ratios) >= 20)


def run_benchmark(data_directory, selected_names):
    def compare_fits(title, case_list, timeout=0):
        return compare_libraries(title, case_list, data_directory, selected_names, ["fit"], timeout=timeout)["fit"]

    if ratios := compare_fits("Other machines and kernels", ESTIMATOR_CASES):
        report_target("At least 4× on average and 1.5× on each", geometric_mean(ratios) >= 4 and min(ratios) >= 1.5)
    if ratios := compare_fits("Probabilities", PROBABILITY_CASES):
        report_target("At least 5× on each", min(ratios) >= 5)
    if ratios := compare_fits("Sparse input", SPARSE_CASES, TIMEOUT_SECONDS):
        report_target("At least 3× on each", min(ratios) >= 3)
    compare_linear_solvers(data_directory, selected_names)
