import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli.helpers import FIXED_PARAMETERS, X_RAW, X, run_fit, run_json, run_predict, write_table, y, y_regression
from oracle import get_data_path
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gramfit
from gramfit.cli.console import FLAG_ADVICE
from gramfit.exceptions import Remedy

IS_OUTSIDE_CIRCLE = np.hypot(*X.T) > 1.2


def test_fixed_parameters_match_scikit_learn_on_all_rows(run_cli):
    frame = write_table("data.csv", kind=np.array(["low", "high, very"])[y])
    result = run_fit(run_cli, "data.csv", "--target", "Kind", *FIXED_PARAMETERS, "--no-calibration")
    assert (result["rows"], result["task"], result["target"]) == (300, "classification", "kind")
    assert (result["train_rows"], result["test_rows"]) == (240, 300)
    assert result["settings"] == {"kernel": "rbf", "C": 1, "gamma": 0.5}
    expected = make_pipeline(StandardScaler(), svm.SVC()).fit(X_RAW, frame.kind).predict(X_RAW).tolist()
    frame.assign(extra="x")[["b", "extra", "a"]].to_csv("new.csv.gz", index=False)
    assert run_cli("predict", "data.gramfit", "new.csv.gz", "-o", "out.csv").code == 0
    assert pd.read_csv("out.csv").kind.tolist() == expected
    model = gramfit.load("data.gramfit")
    assert model.predict(X_RAW).tolist() == model.predict(frame[["b", "a"]]).tolist() == expected
    assert run_json(run_cli, "evaluate", "data.gramfit", "data.csv")["test_score"] == (frame.kind == expected).mean()


def test_tuning_selects_nonlinear_kernel_and_reports_reason(run_cli):
    write_table("data.csv", kind=IS_OUTSIDE_CIRCLE)
    result = run_fit(run_cli, "data.csv")
    interval = result["generalisation_error"]
    assert result["settings"]["kernel"] != "linear"
    assert "linear model" in result["reason"]
    assert interval["low"] < result["test_error"] < interval["high"] < 0.12
    assert result["baseline_score"] == pytest.approx(max(IS_OUTSIDE_CIRCLE.mean(), 1 - IS_OUTSIDE_CIRCLE.mean()))
    assert run_fit(run_cli, "data.csv", "-C", 0.3)["settings"]["C"] == 0.3


def test_duplicated_noise_scores_at_chance_level(run_cli):
    noise = np.random.default_rng(1).integers(0, 2, 300)
    pd.concat([write_table("data.csv", kind=noise)] * 3).to_csv("data.csv", index=False)
    assert not run_fit(run_cli, "data.csv")["beats_baseline"]
    result = run_fit(run_cli, "data.csv", "--gamma", 1000, "-C", 10, "--no-calibration")
    assert result["train_score"] > 0.95
    assert result["test_score"] < 0.6


@pytest.mark.parametrize("scale", [1e-9, 1e100])
def test_regression_predicts_in_target_units(run_cli, scale):
    write_table("data.csv", price=(y_regression + 100) * scale)
    assert run_fit(run_cli, "data.csv", "--gamma", 0.1, "-C", 4, "--epsilon", 0.1)["test_score"] > 0.95
    predicted = run_predict(run_cli, "data.gramfit", "data.csv").price / scale - 100
    assert np.median(np.abs(predicted - y_regression)) < 0.3
    error = run_json(run_cli, "evaluate", "data.gramfit", "data.csv")["test_error"]
    assert error / scale == pytest.approx(np.sqrt(np.mean((predicted - y_regression) ** 2)))


def test_linear_model_is_selected_only_for_linear_target(run_cli):
    write_table("plane.csv", price=y_regression)
    write_table("bowl.csv", price=(X**2).sum(axis=1))
    assert [run_fit(run_cli, name)["estimator"] for name in ("plane.csv", "bowl.csv")] == ["LinearNeuron", "SVR"]


def test_linear_model_matches_statsmodels_in_table_units(run_cli):
    smf = pytest.importorskip("statsmodels.formula.api")
    frame = write_table(
        "data.csv", town=np.array(["A", "A", "B", "C"])[np.arange(300) % 4], price=y_regression + np.arange(300) % 4
    )
    reference = smf.ols("price ~ a + b + town", frame).fit()
    result = run_fit(run_cli, "data.csv", "--model", "linear")
    expected = {"a": "a", "b": "b", "town=B": "town[T.B]", "town=C": "town[T.C]"}
    assert result["weights"] == pytest.approx({name: reference.params[other] for name, other in expected.items()})
    assert result["unique"]
    bounds = run_predict(run_cli, "data.gramfit", "data.csv", "--intervals", "--level", 0.9)[
        ["price low", "price high"]
    ]
    np.testing.assert_allclose(bounds, reference.get_prediction().conf_int(obs=True, alpha=0.1), atol=1e-6)


def test_steps_and_uniqueness_are_reported_for_small_table(run_cli):
    Path("work.csv").write_text("x,y\n1,2\n2,3\n3,5\n")
    out = run_cli("fit", "work.csv", "--model", "linear", "--steps").out
    assert all(text in out for text in ("y = 0.333333 + 1.5*x", "std. error", "unique", "3/2"))
    Path("work.csv").write_text("a,b,y\n1,2,2\n2,4,3\n3,6,5\n")
    assert "b = 2*a" in run_fit(run_cli, "work.csv", "--model", "linear")["uniqueness"]


def test_linear_classifier_equation_holds_for_raw_values(run_cli):
    write_table("data.csv", a=X[:, 0] * 50 + 9, b=X[:, 1] - 3, kind=np.array(["no", "yes"])[y])
    equation = run_fit(run_cli, "data.csv", "--model", "linear", "--no-calibration")["equation"]
    is_positive = pd.read_csv("data.csv").eval(equation.removeprefix("kind leans to yes where "))
    assert is_positive.tolist() == (run_predict(run_cli, "data.gramfit", "data.csv").kind == "yes").tolist()


def test_column_selection_and_target_leakage_caution(run_cli):
    write_table("data.csv", row=np.arange(300), invoiced=y_regression * 1.25, price=y_regression)
    linear = ("data.csv", "--model", "linear")
    result = run_fit(run_cli, *linear)
    assert result["columns"] == ["a", "b", "invoiced"]
    assert result["cautions"][0].startswith("'invoiced' gives the target away")
    assert run_fit(run_cli, *linear, "--drop", "A,invoiced")["columns"] == ["b"]
    assert run_fit(run_cli, *linear, "--features", "row", "--features", 2)["columns"] == ["row", "b"]


def test_groups_and_time_order_determine_test_rows(run_cli):
    person = np.arange(300) // 10
    group_values = np.random.default_rng(0).normal(size=(3, 30))[:, person]
    write_table("data.csv", a=group_values[0] + X[:, 0] / 99, b=group_values[1], person=person, price=group_values[2])
    overfit_arguments = ("data.csv", "--kernel", "rbf", "--gamma", 50, "-C", 10, "--epsilon", 0.1)
    assert run_fit(run_cli, *overfit_arguments, "--drop", "person")["test_score"] > 0.8
    assert run_fit(run_cli, *overfit_arguments, "--group", "person")["test_score"] < 0.2
    assert run_fit(run_cli, *overfit_arguments, "--drop", "person", "--ordered")["test_score"] < 0.2


def test_values_present_only_in_test_rows(run_cli):
    is_singleton = np.arange(300) == 7
    write_table(
        "data.csv",
        gap=np.where(is_singleton, np.nan, X[:, 0]),
        town=np.where(is_singleton, "B", "A"),
        kind=np.where(is_singleton, "rare", y),
    )
    assert run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)["test_score"] > 0.8


def test_dropped_rows_are_reported(run_cli):
    write_table("data.csv", price=np.where(np.arange(300) % 100 == 1, -5, y_regression))
    completed = run_cli("fit", "data.csv", "--model", "linear", "--missing", "-5")
    assert "Left out 3 rows without a value in 'price', the first at line 3." in completed.out


def test_tiny_tables(run_cli):
    Path("tiny.txt").write_text("0 1:100\n0 1:110\n1 1:180\n1 1:190\n")
    run_fit(run_cli, "tiny.txt")
    assert run_predict(run_cli, "tiny.gramfit", "tiny.txt").label.tolist() == [0, 0, 1, 1]
    Path("two.csv").write_text("a,kind\n1,x\n2,y\n")
    assert run_fit(run_cli, "two.csv")["test_score"] is None
    assert run_predict(run_cli, "two.gramfit", "two.csv").kind.tolist() == ["x", "y"]


def test_standard_input(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x;y\n1;2,5\n2;4,5\n3;6,5\n")))
    result = run_fit(run_cli, "-", "--model", "linear")
    assert (result["model"], result["equation"]) == ("model.gramfit", "y = 0.5 + 2*x")


def test_curve_reports_errors_by_training_size(run_cli):
    write_table("data.csv", price=y_regression)
    result = run_json(run_cli, "curve", "data.csv", "--model", "linear", "--sizes", "6,30,240")
    assert result["ratios"] == [2, 10, 80]
    assert result["test"]["mean"][0] > result["test"]["mean"][-1] > result["training"]["mean"][0]
    write_table("data.csv", kind=IS_OUTSIDE_CIRCLE)
    assert "Mean error rate of 2 repeats" in run_cli("curve", "data.csv", "--sizes", "0.2,1", "--repeats", 2).out


def test_control_characters_are_escaped(run_cli):
    write_table("\x1b[2J.csv", **{"c\x1b": ["\x1b[1m", "b"] * 150, "k\x1b[31m": np.array(["\x1b]0;x\x07", "b"])[y]})
    completed = run_cli("fit", "\x1b[2J.csv", "--model", "linear", "-C", 1)
    assert completed.code == 0
    other_output = run_cli("inspect", "\x1b[2J.gramfit").out + run_cli("fit", "\x1b[2J.csv", "--target", "\x1b").err
    assert "\x1b" not in completed.out + other_output


@pytest.mark.filterwarnings("always")
def test_non_convergence_is_reported(run_cli):
    write_table("data.csv", kind=y)
    completed = run_cli("fit", "data.csv", "--max-time", 1e-9)
    assert "NOT converged (max_time)" in completed.out
    assert completed.err.startswith("gramfit: warning: ")
    assert "SVC stopped" in completed.err


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", "absent.csv", "Cannot open absent.csv: No such file"),
        ("a,kind\n1,x\n2,x\n", "bad", "one class only"),
        ("a,kind\n1,x\n2,y\n", "bad --target kynd", "no column 'kynd'.*Is it 'kind'"),
        ("a,kind\n1,x\n2,y\n", "bad --task regression", "--task classification"),
        ("a,kind\n1,x\n2,y\n", "bad -C -1", "'C' parameter"),
        ("a,kind\n1,x\n2,y\n", "bad --max-time -1", "'max_time' parameter"),
        ("a,kind\n1,x\n2,y\n", "bad --epsilon 1", "for regression only"),
        ("a,kind\n1,x\n2,y\n", "bad --model linear --gamma 1", "--gamma is a kernel machine's"),
        ("a,kind\n1,x\n2,y\n", "bad --features kind", "is the target"),
        ("a,kind\n1,x\n2,y\n", "bad --sheet 1", "not a workbook"),
        ("a,kind\n1,x\n2,y\n", "bad --encoding klingon", "no encoding 'klingon'"),
        ("a,kind\n1,x\n2,y\n", "bad --report earlier", "Two outputs"),
        ("a,kind\n1,x\n1,y\n", "bad", "no column to predict from"),
        ("a;kind\n1,234;x\n2,345;y\n", "bad", "line 2: .* --decimal"),
        ("a;kind\n1.234;x\n750;y\n", "bad", "line 2: .* --decimal"),
        ("1 1:2\n0 1:x\n", "bad", "bad, line 2: '1:x'"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_output(run_cli, content, arguments, message):
    Path("bad").write_text(content)
    Path("earlier").write_text("kept")
    completed = run_cli("fit", *arguments.split(), "-o", "earlier", "--json")
    assert (completed.code, completed.out, completed.err.count("\n")) == (1, "", 1)
    assert re.search(message, completed.err)
    assert Path("earlier").read_text() == "kept"


@pytest.mark.parametrize(
    "command", ["fit absent.csv", "curve absent.csv", "predict absent absent.csv", "evaluate absent absent.csv"]
)
@pytest.mark.parametrize("device", ["cuda:4096", "abacus"])
def test_unavailable_device_is_reported_before_any_file_is_read(run_cli, command, device):
    completed = run_cli(*command.split(), "--device", device)
    assert (completed.code, completed.out, completed.err.count("\n")) == (1, "", 1)
    assert completed.err.startswith("gramfit: error: ")
    assert device in completed.err
    assert "absent" not in completed.err


def test_every_remedy_has_command_line_advice():
    assert FLAG_ADVICE.keys() == set(Remedy)


def test_output_paths_are_validated_before_fitting(run_cli):
    write_table("data.csv", kind=y)
    assert "would overwrite the input" in run_cli("fit", "data.csv", "-o", "data.csv").err
    assert "would overwrite the input" in run_cli("fit", "data.csv", "--report", "data.csv").err
    assert "there is no directory" in run_cli("fit", "data.csv", "-o", "absent/model").err
    assert "it is a directory" in run_cli("fit", "data.csv", "-o", ".").err


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/null")
def test_device_file_is_written_and_not_replaced(run_cli):
    assert run_cli("example", "iris", "-o", "/dev/null").code == 0
    assert Path("/dev/null").is_char_device()


def test_help_has_examples_and_imports_no_numerical_library():
    code = "import sys; from gramfit.cli.app import app; app(['fit', '-h'], standalone_mode=False); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "gramfit fit sales.csv" in out
    assert not {"numpy", "polars", "sklearn"} & set(out.split())


def test_shell_completion(run_cli, monkeypatch):
    for name, value in {
        "_GRAMFIT_COMPLETE": "complete_bash",
        "COMP_WORDS": "gramfit fit --ta",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert run_cli().out.split() == ["--target", "--task"]


@pytest.mark.parametrize(("name", "min_score"), [("cancer", 0.95), ("diabetes", 0.45), ("iris", 0.92), ("wine", 0.94)])
def test_example_datasets_reach_minimum_score(run_cli, name, min_score):
    assert run_cli("example", name, "-o", "data.csv").code == 0
    assert run_fit(run_cli, "data.csv")["test_score"] >= min_score


def test_real_table_with_text_and_missing_values(run_cli):
    assert (
        run_fit(run_cli, get_data_path("messy/titanic.csv"), "--target", "survived", *FIXED_PARAMETERS)["test_score"]
        > 0.78
    )


def test_normalized_sparse_features_are_not_rescaled(run_cli):
    run_fit(run_cli, get_data_path("libsvm/reuters.t.gz"), "--kernel", "linear", "-C", 1)
    evaluation = run_json(
        run_cli, "evaluate", "reuters.gramfit", get_data_path("libsvm/reuters.gz"), "--ignore-extra-features"
    )
    assert evaluation["test_score"] > 0.94
