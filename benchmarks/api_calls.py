"""The `assess` functions and the commands, against their scikit-learn equivalents."""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import polars as pl
from harness import ENVIRONMENT, format_duration, is_selected, print_table, run_in_subprocess
from parameter_sweep import SweepCase, generate_dataset, measure_call_time
from sklearn import inspection, model_selection, svm

FUNCTION_ROW_COUNTS = (150, 3000)
COMMAND_ROW_COUNTS = (150, 20_000)
FIT_SCRIPT = """
import joblib, pandas
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
X = pandas.read_csv("rows.csv")
y = X.pop("class")
model = make_pipeline(StandardScaler(), SVC(gamma=0.05, cache_size=2000))
train, test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
print(model.fit(train, y_train).score(train, y_train), model.score(test, y_test))
joblib.dump(model.fit(X, y), "peer.joblib")
"""
LOAD_SCRIPT = """
import joblib, pandas
model = joblib.load("peer.joblib")
X = pandas.read_csv("rows.csv")
y = X.pop("class")
"""
FIXED_ARGUMENTS = "rows.csv --kernel rbf -C 1 --gamma 0.05"
# Each command, and the equivalent script, if there is one.
BASELINE_SCRIPTS = {
    f"fit {FIXED_ARGUMENTS} --no-calibration": FIT_SCRIPT,
    "predict rows.gramfit rows.csv -o out.csv": LOAD_SCRIPT + 'pandas.Series(model.predict(X)).to_csv("out.csv")',
    "evaluate rows.gramfit rows.csv": LOAD_SCRIPT + "print(model.score(X, y))",
    "inspect rows.gramfit": LOAD_SCRIPT + "print(model)",
    "export rows.gramfit -o rows.onnx": None,
    f"curve {FIXED_ARGUMENTS}": None,
    "fit rows.csv -o tuned.gramfit": None,
}


def measure_warm_call(function):
    function()
    return measure_call_time(function)


def measure_functions(row_count):
    """Return, for each function, gramfit's seconds and those of scikit-learn's equivalent or None."""
    import gramfit
    from gramfit import assess

    X, y, _, _ = generate_dataset(SweepCase("", row_count=row_count, feature_count=10))
    model = gramfit.SVC().fit(X, y)
    peer_model = svm.SVC().fit(X, y)
    grid = {"C": [0.1, 1, 10]}
    sizes = [row_count // 8, row_count // 4, row_count // 2]

    def save_and_load():
        path = Path(directory, "model")
        gramfit.save(model, path)
        gramfit.load(path)

    calls = {
        "errors": lambda: assess.errors(model, X, y, cv=5),
        "learning_curve": lambda: assess.learning_curve(model, X, y, sizes=sizes, repeats=5),
        "importance": lambda: assess.importance(model, X, y, repeats=2),
        "minimise_risk": lambda: assess.minimise_risk(model, X, y, grid),
        "structural_risk": lambda: assess.structural_risk(model, X, y),
        "separable": lambda: assess.separable(X, y),
        "save, load": save_and_load,
    }
    peer_calls = {
        "errors": lambda: model_selection.cross_validate(peer_model, X, y, return_train_score=True, n_jobs=2),
        "learning_curve": lambda: model_selection.learning_curve(peer_model, X, y, train_sizes=sizes, n_jobs=2),
        "importance": lambda: inspection.permutation_importance(peer_model, X, y, n_repeats=2, n_jobs=2),
        "minimise_risk": lambda: model_selection.GridSearchCV(peer_model, grid, n_jobs=2).fit(X, y),
    }
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, call in calls.items():
            seconds = measure_warm_call(call)
            peer_seconds = measure_warm_call(peer_calls[name]) if name in peer_calls else None
            results[name] = (seconds, peer_seconds)
    return results


def measure_process(arguments, directory):
    command = [sys.executable, *arguments]
    run_command = partial(subprocess.run, command, cwd=directory, env=ENVIRONMENT, capture_output=True, check=True)
    return min(timeit.repeat(run_command, number=1, repeat=2))  # the first run may compile


def measure_commands(row_count):
    """Return, for each command, its seconds and those of the baseline script or None."""
    X, y, _, _ = generate_dataset(SweepCase("", row_count=row_count))
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        pl.DataFrame(X).with_columns(pl.Series("class", y)).write_csv(Path(directory, "rows.csv"))
        for command, script in BASELINE_SCRIPTS.items():
            seconds = measure_process(["-m", "gramfit", *command.split()], directory)
            peer_seconds = measure_process(["-c", script], directory) if script else None
            results[command] = (seconds, peer_seconds)
    return results


def print_results(title, results_by_row_count, units_per_second):
    header = ["Call"]
    rows = {}
    for row_count, results in results_by_row_count.items():
        header += [f"{row_count:,} rows", "Ratio"]
        for name, (seconds, peer_seconds) in results.items():
            ratio = f"{peer_seconds / seconds:.1f}" if peer_seconds else ""
            rows.setdefault(name, [f"`{name}`"]).extend([format_duration(units_per_second * seconds), ratio])
    print_table(title, header, rows.values())


def run_benchmark(data_directory, selected_names):
    if is_selected("functions", selected_names):
        results = {count: run_in_subprocess(measure_functions, row_count=count) for count in FUNCTION_ROW_COUNTS}
        print_results("Functions of an SVC, in ms", results, units_per_second=1000)
    if is_selected("commands", selected_names):
        results = {count: measure_commands(count) for count in COMMAND_ROW_COUNTS}
        print_results("Commands as whole processes, in seconds", results, units_per_second=1)
