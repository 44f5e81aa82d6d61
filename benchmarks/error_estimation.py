"""Exact leave-one-out against refitting, and how often the intervals of `assess.errors` cover the true error."""

import time

import cases
import numpy as np
from harness import create_estimator, is_selected, measure_best_time, print_table, report_target, run_in_subprocess
from joblib import Parallel, cpu_count, delayed

TARGET_RATIO = 100
# The case name, the row count, and the number of rows that the peer refits. Its time is extrapolated to all rows.
LOO_CASES = [
    ("magic", 2000, 2000),
    ("a9a", 2000, 40),
    ("covertype", 2000, 100),
    ("california", 2000, 60),
    ("magic", 10_000, 10),
]
COVERAGE_CASES = [("SVC", "Gaussian"), ("SVC", "no signal"), ("SVR", "Gaussian"), ("SVR", "Student's t, 3 df")]
COVERAGE_ROW_COUNTS = (20, 100, 500)
SIMULATION_COUNT = 300


def load_first_rows(name, row_count, data_directory):
    case = cases.CASES_BY_NAME[name]
    X, y, _, _ = cases.load_case(case, data_directory)
    return case, X[:row_count], y[:row_count]


def measure_gramfit_loo(name, row_count, data_directory):
    """Time the fit and leave-one-out together."""
    from gramfit import assess

    case, X, y = load_first_rows(name, row_count, data_directory)
    model = create_estimator("gramfit", case.estimator_name, case.parameters)
    results = []
    seconds = measure_best_time(lambda: results.append(assess.leave_one_out(model.fit(X, y), X, y)))
    return {"seconds": seconds, "refit_count": results[0].refits, "predictions": results[0].predicted.tolist()}


def predict_by_refitting(model, X, y, indices):
    predictions = []
    for index in indices:
        model.fit(np.delete(X, index, axis=0), np.delete(y, index))
        predictions.append(model.predict(X[[index]])[0].item())
    return predictions


def measure_peer_loo(name, row_count, data_directory, refit_count):
    """Refit in one process per core, started before the timing. As in gramfit, gamma is computed from all rows."""
    case, X, y = load_first_rows(name, row_count, data_directory)
    gamma = 1 / (X.shape[1] * X.var())
    model = create_estimator("scikit-learn", case.estimator_name, case.parameters | {"gamma": gamma})
    index_chunks = np.array_split(range(refit_count), cpu_count())
    with Parallel(cpu_count()) as parallel:
        parallel(delayed(predict_by_refitting)(model, X[:200], y[:200], [0]) for _ in range(2 * cpu_count()))
        start = time.perf_counter()
        predictions = parallel(delayed(predict_by_refitting)(model, X, y, indices) for indices in index_chunks)
    seconds = (time.perf_counter() - start) * row_count / refit_count
    return {"seconds": seconds, "predictions": np.concatenate(predictions).tolist()}


def measure_coverage(estimator_name, noise, row_count):
    """Return how often the 95% interval contains the true error, and its median bounds relative to that error.

    The true error is that of the model fitted to all rows.
    """
    import gramfit

    def generate_samples(count, rng):
        X = rng.normal(size=(count, 5))
        y = rng.standard_t(3, count) if "Student" in noise else rng.normal(size=count)
        if noise != "no signal":
            y += X[:, 0]
        if estimator_name == "SVC":
            return X, y > 0
        return X, y

    rng = np.random.default_rng(0)
    model = getattr(gramfit, estimator_name)(n_jobs=1)
    relative_bounds = []
    for seed in range(SIMULATION_COUNT):
        X, y = generate_samples(row_count, rng)
        interval = gramfit.assess.errors(model, X, y).generalisation
        model.fit(X, y)
        true_error = gramfit.assess.generalisation_error(model, generate_samples, samples=10_000, seed=seed).error
        relative_bounds.append([interval.low / true_error, interval.high / true_error])
    low, high = np.transpose(relative_bounds)
    return float(np.mean((low <= 1) & (high >= 1))), float(np.median(low)), float(np.median(high))


def compare_leave_one_out(loo_cases, data_directory):
    rows = []
    ratios = {}
    for name, row_count, refit_count in loo_cases:
        arguments = {"name": name, "row_count": row_count, "data_directory": str(data_directory)}
        result = run_in_subprocess(measure_gramfit_loo, **arguments)
        peer_result = run_in_subprocess(measure_peer_loo, refit_count=refit_count, **arguments)
        differences = np.subtract(result["predictions"][:refit_count], peer_result["predictions"])
        match_count = np.count_nonzero(np.abs(differences) < 0.01)
        ratio = peer_result["seconds"] / result["seconds"]
        ratios[name, row_count] = ratio
        times = [f"{peer_result['seconds']:,.0f}", f"{result['seconds']:.3f}", f"{ratio:,.0f}"]
        rows.append(
            [name, f"{row_count:,}", f"{result['refit_count']:,}", *times, f"{match_count:,} of {refit_count:,}"]
        )
    header = ["Case", "Rows", "gramfit's refits", "scikit-learn, s", "gramfit, s", "Ratio", "Same prediction"]
    print_table("Exact leave-one-out", header, rows)
    print(
        "\nscikit-learn refits on every core. Where it refits only some rows (last column), its time is extrapolated "
        "to all. gramfit's time includes the fit. Predictions count as the same within 0.01."
    )
    if ratio := ratios.get(("magic", 2000)):
        report_target(f"2,000 rows of magic: {ratio:,.0f}×, against a target of {TARGET_RATIO}×", ratio >= TARGET_RATIO)


def print_coverage():
    rows = []
    for estimator_name, noise in COVERAGE_CASES:
        row = [estimator_name, noise]
        for row_count in COVERAGE_ROW_COUNTS:
            coverage, low, high = measure_coverage(estimator_name, noise, row_count)
            row.append(f"{coverage:.1%} ({low:.2f} to {high:.2f})")
        rows.append(row)
    header = ["Model", "Noise", *(f"{row_count} rows" for row_count in COVERAGE_ROW_COUNTS)]
    print_table("Coverage of the 95% interval of `assess.errors`", header, rows)
    print(f"\n{SIMULATION_COUNT} data sets per cell. In brackets, the median bounds as multiples of the true error.")


def run_benchmark(data_directory, selected_names):
    if loo_cases := [case for case in LOO_CASES if is_selected(case[0], selected_names)]:
        compare_leave_one_out(loo_cases, data_directory)
    if is_selected("coverage", selected_names):
        print_coverage()
