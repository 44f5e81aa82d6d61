import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli.helpers import FIXED_PARAMETERS, X, run_fit, run_json, run_predict, write_table, y, y_regression
from sklearn.datasets import dump_svmlight_file

import gramfit

COLORS = np.array(["Red", "green", "blue"])[np.arange(300) % 3]


@pytest.mark.parametrize(
    ("labels", "expected_labels"),
    [(["007", "+1"], None), (["1.2", "1.7"], None), (["NA", "None"], None), (["=1+1", "-"], ["'=1+1", "-"])],
)
def test_labels_keep_their_spelling_and_formulas_are_escaped(run_cli, labels, expected_labels):
    write_table("data.csv", kind=np.array(labels)[y])
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    assert set(run_cli("predict", "data.gramfit", "data.csv").out.split()[1:]) == set(expected_labels or labels)


def test_every_row_gets_a_prediction(run_cli):
    write_table("data.csv", colour=COLORS, kind=COLORS == "Red")
    assert run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)["test_score"] == 1
    Path("new.csv").write_text("Colour ;id;B;a\nRED;=1;5;1e6\nblue;002;;?\npink;3;5,0;1e6\n")
    completed = run_cli("predict", "data.gramfit", "new.csv", "--keep", "id")
    assert completed.out.split()[:3] == ["id,kind", "'=1,True", "002,False"]
    assert len(completed.out.split()) == 4
    assert "'pink', in 1 row" in completed.err
    assert "means: 'a' (1), 'b' (1)" in completed.err


def test_training_column_format_applies_to_single_row(run_cli):
    rows = "".join(
        f"{day:02}/0{1 + day % 2}/2024;{day % 5},5;{day + 31 * (day % 2) + day % 5}\n" for day in range(1, 29)
    )
    Path("data.csv").write_text(f"day;size;total\n{rows}")
    run_fit(run_cli, "data.csv", "--model", "linear")
    for row in "03/02/2024;1,750", "2024-02-03;1.75":
        Path("new.csv").write_text(f"day;size\n{row}\n")
        assert run_predict(run_cli, "data.gramfit", "new.csv").total.tolist() == pytest.approx([35.25])


def test_headerless_file_may_omit_target(run_cli):
    np.savetxt("data.txt", np.c_[y_regression, np.ones(300), X])
    np.savetxt("new.txt", np.c_[1, X[:1]])
    run_fit(run_cli, "data.txt", "--target", 1, "--model", "linear")
    assert run_predict(run_cli, "data.gramfit", "new.txt").equals(run_predict(run_cli, "data.gramfit", "data.txt")[:1])
    np.savetxt("new.txt", X)
    assert "2 columns without names" in run_cli("predict", "data.gramfit", "new.txt").err


def test_probabilities_sum_to_one_and_match_predictions(run_cli):
    write_table("data.csv", kind=np.array(["low", "mid", "top"])[np.digitize(y_regression, [-1, 3])])
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    actual = run_predict(run_cli, "data.gramfit", "data.csv", "--probabilities").set_index("kind")
    np.testing.assert_allclose(actual.sum(axis=1), 1)
    assert actual.idxmax(axis=1).tolist() == [
        f"P({kind})" for kind in run_predict(run_cli, "data.gramfit", "data.csv").kind
    ]
    assert "no intervals" in run_cli("predict", "data.gramfit", "data.csv", "--intervals").err


def test_svr_intervals_cover_new_targets(run_cli):
    frame = write_table("all.csv", price=1000 * (np.sin(X[:, 0]) + np.random.default_rng(1).normal(size=300) / 5))
    frame[:150].to_csv("data.csv", index=False)
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    actual = run_predict(run_cli, "data.gramfit", "all.csv", "--level", 0.8)[150:]
    assert 0.7 < frame.price[150:].between(actual["price low"], actual["price high"]).mean() < 0.9


@pytest.mark.parametrize(("zero_based", "empty_columns"), [(False, 0), (True, 0), (True, 30)])
def test_libsvm_index_base_and_feature_count_are_fixed_by_training(run_cli, zero_based, empty_columns):
    rows = np.c_[X[:, :1], np.zeros((300, empty_columns)), X[:, 1:]]
    rows[::2, 0] = 0
    dump_svmlight_file(rows, y_regression, "train", zero_based=zero_based)
    dump_svmlight_file(rows[::2], y_regression[::2], "new", zero_based=zero_based)  # never mentions the first feature
    run_fit(run_cli, "train", *FIXED_PARAMETERS, "--epsilon", 0.1)
    all_predictions, subset_predictions = (
        run_predict(run_cli, "train.gramfit", name).label.tolist() for name in ("train", "new")
    )
    assert subset_predictions == pytest.approx(all_predictions[::2])
    assert gramfit.load("train.gramfit").predict(rows) == pytest.approx(all_predictions)
    Path("wider").write_text(Path("new").read_text().replace("\n", " 99:1\n"))
    assert "line 1: feature 99 is unknown" in run_cli("predict", "train.gramfit", "wider").err
    assert (
        run_predict(run_cli, "train.gramfit", "wider", "--ignore-extra-features").label.tolist() == subset_predictions
    )


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize(
    "name", ["SVC", "NuSVC", "AutoSVC", "SVR", "NuSVR", "AutoSVR", "LinearNeuron", "KernelRidge", "OneClassSVM"]
)
def test_estimator_saved_from_python(run_cli, name, has_names):
    frame = write_table("data.csv", a=X[:, 0], b=X[:, 1], goal=y + 5 if "SVC" in name else y_regression)
    rows = frame[["b", "a"]] if has_names else X
    gramfit.save(model := getattr(gramfit, name)().fit(rows, frame.goal), "model")
    np.testing.assert_allclose(run_predict(run_cli, "model", "data.csv").goal, model.predict(rows), atol=1e-9)
    assert run_json(run_cli, "inspect", "model")["columns"] == (["b", "a"] if has_names else None)
    assert "Predicts" in run_cli("inspect", "model").out
    if hasattr(model, "score"):
        score = run_json(run_cli, "evaluate", "model", "data.csv")["test_score"]
        assert score == pytest.approx(model.score(rows, frame.goal))


def test_estimators_with_text_columns_multiple_targets_or_no_predict_method(run_cli):
    frame = write_table("data.csv", a=X[:, 0], b=X[:, 1], colour=COLORS)
    gramfit.save(gramfit.AutoSVC(kernel="linear", C=1).fit(frame, COLORS == "Red"), "model")
    assert run_predict(run_cli, "model", "data.csv").prediction.tolist() == (COLORS == "Red").tolist()
    gramfit.save(gramfit.LinearNeuron().fit(X, 2 * X), "model")
    np.testing.assert_allclose(run_predict(run_cli, "model", "data.csv"), 2 * X, atol=1e-12)
    gramfit.save(ball := gramfit.EnclosingBall().fit(X), "model")
    np.testing.assert_allclose(run_predict(run_cli, "model", "data.csv").distance, ball.distances(X))
    pd.DataFrame({"a": [1, None], "b": [2, 3]}).to_csv("gap.csv", index=False)
    assert "line 3: column 'a' is empty" in run_cli("predict", "model", "gap.csv").err


def test_export_writes_onnx_and_libsvm_files(run_cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    gramfit.save(model := gramfit.SVR().fit(X, y_regression), "model")
    assert run_cli("export", "model", "-o", "m.onnx").code == run_cli("export", "model", "-o", "m.txt").code == 0
    session = onnxruntime.InferenceSession("m.onnx")
    [model_input] = session.get_inputs()
    actual = session.run(None, {model_input.name: X.astype(float if "double" in model_input.type else np.float32)})[0]
    np.testing.assert_allclose(actual.ravel(), model.predict(X), atol=1e-4)
    assert Path("m.txt").read_text().startswith("svm_type epsilon_svr")
    gramfit.save(gramfit.LinearNeuron().fit(X, y_regression), "model")
    assert run_cli("export", "model", "-o", "m.txt").err.startswith("gramfit: error:")


def test_inspect_reports_fit_results(run_cli):
    write_table("data.csv", colour=COLORS, price=y_regression)
    result = run_fit(run_cli, "data.csv", "--model", "linear")
    out = run_cli("inspect", "data.gramfit").out
    assert all(text in out for text in (result["equation"], *result["decisions"], f"R² {result['test_score']:.4f}"))


def test_evaluate_counts_unknown_labels_as_errors_and_skips_missing_labels(run_cli):
    write_table("data.csv", kind=np.where(X[:, 0] > 0, "up", "down"))
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    Path("new.csv").write_text("a,b,truth\n1.02e6,5,UP.\n1.02e6,5,left\n1.02e6,5,\n")
    result = run_json(run_cli, "evaluate", "data.gramfit", "new.csv", "--target", "truth")
    assert (result["rows"], result["test_score"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("a\n1\n", "data.gramfit bad", "no column 'b'"),
        ("1,2\n3,4\n", "data.gramfit bad", "no header"),
        ("1 1:2\n", "data.gramfit bad", "fitted on named columns"),
        ("a,b\n1,2\n", "bad data.csv", "not a gramfit model"),
        ("a,b\n1,2\n", "data.gramfit bad --probabilities", "no probabilities"),
        ("a,b\n1,2\n", "data.gramfit bad --level 95", "level"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_output(run_cli, content, arguments, message):
    write_table("data.csv", price=y_regression)
    run_fit(run_cli, "data.csv", "--model", "linear")
    Path("bad").write_text(content)
    Path("earlier").write_text("kept")
    completed = run_cli("predict", *arguments.split(), "-o", "earlier")
    assert (completed.code, completed.out, completed.err.count("\n")) == (1, "", 1)
    assert re.search(message, completed.err)
    assert Path("earlier").read_text() == "kept"
