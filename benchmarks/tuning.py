"""Tuning against `GridSearchCV(n_jobs=2)` over the fastest peer: the same grid, and the default search."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import cases
import numpy as np
from cases import Case
from compare import load_arrays
from harness import (
    LIBRARIES,
    PEERS,
    create_estimator,
    format_shape,
    is_selected,
    measure_best_time,
    measure_time,
    print_table,
    report_target,
    run_in_subprocess,
)
from sklearn.model_selection import GridSearchCV, check_cv

MAX_ROWS = 5000
CASES_WITH_GRID_TARGET = ["magic", "pendigits", "california"]
CASES = [
    Case("magic", "tables/magic.csv.gz", {}),
    Case("pendigits", "tables/pendigits.csv.gz", {}),
    Case("california", "tables/california.csv.gz", {}, estimator_name="SVR"),
    Case("svmguide1", "libsvm/svmguide1", {}),
    Case("svmguide3", "libsvm/svmguide3.gz", {}),
    Case("splice", "libsvm/splice.gz", {}),
    Case("svmguide2", "libsvm/svmguide2", {}),
    Case("heart", "libsvm/heart_scale", {}),
]


def create_grid(X, C_exponents=range(-1, 5), gamma_exponents=range(-3, 3)):
    base_gamma = 1 / (X.shape[1] * float(X.astype(float).var()))
    return {
        "C": [4.0**exponent for exponent in C_exponents],
        "gamma": [base_gamma * 4.0**exponent for exponent in gamma_exponents],
    }


def create_peer_search(library, estimator_name, X, y, grid, cv, **options):
    """Return an unfitted search. A small search runs first, so that starting joblib's workers is not timed."""
    model = create_estimator(library, estimator_name, {})
    indices = np.arange(len(y))[:150]
    GridSearchCV(model, {"C": [0.1, 0.2, 0.3, 0.4]}, cv=[(indices, indices)] * 4, n_jobs=2).fit(X, y)
    return GridSearchCV(model, grid, cv=cv, n_jobs=2, **options)


def probe_peer(library, jobs):
    """Return, for each job, the seconds for four of the grid's 180 fits."""
    seconds = []
    for job in jobs:
        X, y, _, _ = load_arrays(job["path"], LIBRARIES[library].dtype)
        first_fold = next(check_cv(5, y, classifier=job["estimator_name"] == "SVC").split(X, y))
        grid = create_grid(X, C_exponents=[0, 3], gamma_exponents=[-2, 1])
        search = create_peer_search(library, job["estimator_name"], X, y, grid, [first_fold], refit=False)
        cv_results = search.fit(X, y).cv_results_
        seconds.append(float(cv_results["mean_fit_time"].sum() + cv_results["mean_score_time"].sum()))
    return seconds


def summarize_search(search, seconds, X_test, y_test):
    """The loss on each test row is in the score's units, so that two searches can be compared row by row."""
    y_pred = search.predict(X_test)
    losses = y_pred != y_test if hasattr(search, "classes_") else (y_pred - y_test) ** 2 / y_test.var()
    return {
        "seconds": seconds,
        "mean_scores": search.cv_results_["mean_test_score"].tolist(),
        "losses": losses.astype(float).tolist(),
    }


def measure_peer_searches(library, jobs):
    results = []
    for job in jobs:
        X, y, X_test, y_test = load_arrays(job["path"], LIBRARIES[library].dtype)
        search = create_peer_search(library, job["estimator_name"], X, y, create_grid(X), cv=5)
        seconds = measure_time(partial(search.fit, X, y))
        results.append(summarize_search(search, seconds, X_test, y_test))
    return results


def measure_gramfit_searches(jobs):
    """Return the results of the exhaustive searches, and those of the default searches."""
    grid_results = []
    default_results = []
    for job in jobs:
        X, y, X_test, y_test = load_arrays(job["path"], np.float64)
        grid_parameters = {"param_grid": create_grid(X), "search": "exhaustive", "scale": False, "cv": 5}
        for parameters, results in [(grid_parameters, grid_results), ({}, default_results)]:
            search = create_estimator("gramfit", "Auto" + job["estimator_name"], parameters)
            seconds = measure_best_time(partial(search.fit, X, y))
            results.append(summarize_search(search, seconds, X_test, y_test))
    return grid_results, default_results


def measure_fastest_peers(fastest_peers, jobs):
    """Return the result of each job with its fastest peer. All jobs of one peer share a process."""
    results = [None] * len(jobs)
    for peer in PEERS:
        if indices := [index for index, fastest in enumerate(fastest_peers) if fastest == peer]:
            peer_results = run_in_subprocess(measure_peer_searches, library=peer, jobs=[jobs[i] for i in indices])
            for index, result in zip(indices, peer_results, strict=True):
                results[index] = result
    return results


def format_times(peer_result, result):
    ratio = peer_result["seconds"] / result["seconds"]
    return [f"{peer_result['seconds']:.3g}", f"{result['seconds']:.3g}", f"{ratio:.1f}"]


def print_grid_results(names, peer_results, gramfit_results):
    rows = []
    is_met_by_name = {}
    for name, peer_result, result in zip(names, peer_results, gramfit_results, strict=True):
        max_difference = np.abs(np.subtract(peer_result["mean_scores"], result["mean_scores"])).max()
        rows.append([name, *format_times(peer_result, result), f"{max_difference:.4f}"])
        if name in CASES_WITH_GRID_TARGET:
            is_met_by_name[name] = peer_result["seconds"] / result["seconds"] >= 15 and max_difference <= 0.002
    header = ["Set", "GridSearchCV", "gramfit", "Ratio", "Largest difference in a mean score"]
    print_table("Tuning: a 6 × 6 grid on 5 folds with the refit, in seconds", header, rows)
    if is_met_by_name:
        description = f"The exhaustive search, at least 15× with scores within 0.002 on {', '.join(is_met_by_name)}"
        report_target(description, all(is_met_by_name.values()))


def print_default_results(names, peer_results, gramfit_results):
    rows = []
    ratios = []
    is_any_worse = False
    for name, peer_result, result in zip(names, peer_results, gramfit_results, strict=True):
        improvements = np.subtract(peer_result["losses"], result["losses"])
        half_width = 2 * improvements.std(ddof=1) / np.sqrt(len(improvements))
        scores = [f"{1 - np.mean(losses):.4f}" for losses in (peer_result["losses"], result["losses"])]
        rows.append(
            [name, *format_times(peer_result, result), *scores, f"{improvements.mean():+.4f} ± {half_width:.4f}"]
        )
        ratios.append(peer_result["seconds"] / result["seconds"])
        is_any_worse |= improvements.mean() < -half_width
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.1f}**", "", "", ""])
    header = ["Set", "GridSearchCV", "gramfit", "Ratio", "Its test score", "Ours", "Difference ± 2 standard errors"]
    print_table("Tuning: the default search against that grid, in seconds", header, rows)
    report_target("The default search, at least 40× on average", geometric_mean(ratios) >= 40)
    report_target("Its test score, no worse by two standard errors on any set", not is_any_worse)


def run_benchmark(data_directory, selected_names):
    selected_cases = [case for case in CASES if is_selected(case.name, selected_names)]
    if not selected_cases:
        return
    jobs = []
    shapes = []
    with tempfile.TemporaryDirectory() as directory:
        for case in selected_cases:
            X, y, X_test, y_test = cases.load_case(case, data_directory)
            path = Path(directory) / f"{case.name}.npz"
            np.savez(path, X[:MAX_ROWS], y[:MAX_ROWS], X_test, y_test)
            jobs.append({"path": str(path), "estimator_name": case.estimator_name})
            shapes.append(format_shape(X[:MAX_ROWS].shape))
        print("Timing the searches", file=sys.stderr)
        probe_seconds = np.transpose([run_in_subprocess(probe_peer, library=peer, jobs=jobs) for peer in PEERS])
        fastest_peers = [PEERS[index] for index in probe_seconds.argmin(axis=1)]
        peer_results = measure_fastest_peers(fastest_peers, jobs)
        grid_results, default_results = run_in_subprocess(measure_gramfit_searches, jobs=jobs)
    names = [case.name for case in selected_cases]
    rows = [
        [name, shape, *(f"{seconds:.3g}" for seconds in times), peer]
        for name, shape, times, peer in zip(names, shapes, probe_seconds, fastest_peers, strict=True)
    ]
    header = ["Set", "Training shape", *PEERS, "Peer"]
    print_table("Tuning: seconds for 4 of the grid's 180 fits, to select the peer", header, rows)
    print_grid_results(names, peer_results, grid_results)
    print_default_results(names, peer_results, default_results)
