"""A streamed table gives the results of an in-memory one. Chunks are 24 KB here, and a sample has about 1,000 rows."""

import gzip
import io
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from cli.helpers import run_fit, run_json, run_predict

import gramfit
from gramfit import metrics
from gramfit.io import reader
from gramfit.model_selection import nystroem_search
from gramfit.utils import resources

ROW_COUNT = 4000
LINEAR = ("--model", "linear")
SMALL_NYSTROEM = ("--model", "nystroem", "--basis", 20)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(reader, "get_chunk_bytes", lambda: 24_000)


@pytest.fixture
def frame():
    """Sorted by town and date, with a town and missing values that only appear near the end."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, ROW_COUNT)).round(5)
    town = np.repeat(["Lund", "Oslo, N", "Borås"], [2500, ROW_COUNT - 2503, 3])
    y = (3 * a + np.sin(2 * b) + 2 * (town != "Lund") + 0.1 * rng.normal(size=ROW_COUNT)).round(5)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) // 5, "D")
    columns = {"n": np.arange(ROW_COUNT), "a": a + 1e4, "b": b, "town": town, "day": days.strftime("%Y-%m-%d"), "y": y}
    frame = pd.DataFrame(columns)
    frame.loc[3900:3915, "b"] = frame.loc[[7, 3000], "y"] = np.nan
    return frame


def save_table(frame, file_format):
    text = frame.to_csv(index=False)
    path = Path("data")
    if file_format == "csv":
        path.write_text(text)
    elif file_format == "parquet":
        frame.to_parquet(path, row_group_size=700)
    elif file_format in ("directory", "partitioned directory"):
        for index, (town, rows) in enumerate(frame.groupby("town", sort=False)):
            directory = path / f"{index}/town={town}" if file_format == "partitioned directory" else path
            directory.mkdir(parents=True, exist_ok=True)
            if file_format == "partitioned directory":
                rows = rows.drop(columns="town")
            elif index > 0:
                rows = rows.iloc[:, ::-1]
            (rows.to_parquet if index == 1 else rows.to_csv)(directory / f"part-{8 + index}", index=False)
        (path / "_SUCCESS").write_text("done")
        (path / "empty.csv").write_text(text.split("\n")[0])
    else:
        dated = frame.assign(day=pd.to_datetime(frame["day"]).dt.strftime("%d/%m/%Y"))
        totals = f",{frame['a'].sum()},{frame['b'].sum()},,,{frame['y'].sum()}\n"
        contents = {
            "gzip": gzip.compress(text.encode()),
            "utf-16": text.replace("\n", "\r\n").encode("utf-16"),
            "carriage returns": text.replace("\n", "\r").encode(),
            "european": b"Export\n\n" + dated.to_csv(index=False, sep=";", decimal=",").encode(),
            "totals": (text.replace("\n100,", "\n\n100,").replace("\n3000,", "\n\n3000,") + totals).encode(),
            "line breaks": text.replace("Oslo, N", "Oslo,\nN").encode(),
            "bare quotes": text.replace("Oslo, N", "Oslo,\nN").replace("Lund", 'L"d').encode(),
            "late code": text.replace(",,", ",-999,").encode(),
            "late token": text.replace(",,", ",broken,").encode(),
        }
        path.write_bytes(contents[file_format])
    return path


FILE_FORMATS = [
    "csv",
    "gzip",
    "parquet",
    "directory",
    "partitioned directory",
    "utf-16",
    "carriage returns",
    "european",
    "totals",
]
FILE_FORMATS += ["line breaks", "bare quotes", "late code", "late token"]


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_chunked_fit_and_predictions_match_in_memory(run_cli, frame, file_format, monkeypatch):
    data = save_table(frame, file_format)
    streamed = run_fit(run_cli, data, "-t", "y", *LINEAR, "--stream", "-o", "streamed")
    chunked = run_cli("predict", "streamed", data, "--keep", "n", "--intervals")
    monkeypatch.setattr(reader, "get_chunk_bytes", lambda: 2**24)
    in_memory = run_fit(run_cli, data, "-t", "y", *LINEAR, "-o", "in_memory")
    assert streamed["streamed"]["passes"] == 3
    assert in_memory["streamed"] is None
    assert (
        (streamed["rows"], streamed["rows_used"])
        == (in_memory["rows"], in_memory["rows_used"])
        == (ROW_COUNT, ROW_COUNT - 2)
    )
    assert streamed["weights"] == pytest.approx(in_memory["weights"], rel=1e-7, abs=1e-9)
    assert {"town=Borås", "b (missing)"} < streamed["weights"].keys()
    assert streamed["decisions"] == in_memory["decisions"]
    assert streamed["notes"][-1] == in_memory["notes"][-1]
    assert streamed["test_error"] == pytest.approx(in_memory["test_error"], rel=0.15)
    expected = run_cli("predict", "in_memory", data, "--keep", "n", "--intervals")
    assert chunked.err == expected.err
    actual, expected = (pd.read_csv(io.StringIO(result.out)) for result in (chunked, expected))
    assert actual["n"].tolist() == list(range(ROW_COUNT))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("file_format", "old", "new", "message"),
    [
        ("csv", "\n3500,", "\n3500,1,", "line 3502: the line has 7 cells"),
        ("line breaks", "\n3500,", "\n3500,1,", "line 4502: the line has 7 cells"),
        ("csv", "\n2000,", '\n"2000,', "line 2002: a quotation mark is not closed"),
        ("european", ";01/12/2021;", ";12/25/2021;", "line 3504: column 'day' contains '12/25/2021'"),
    ],
)
def test_error_in_late_chunk_reports_line_number(run_cli, frame, file_format, old, new, message):
    data = save_table(frame, file_format)
    run_fit(run_cli, data, *LINEAR, "--stream")
    data.write_text(data.read_text().replace(old, new, 1))
    Path("out.csv").write_text("earlier")
    for command in ("fit", data, *LINEAR, "--stream"), ("predict", "data.gramfit", data, "-o", "out.csv"):
        completed = run_cli(*command)
        assert completed.code == 1
        assert message in completed.err
    assert Path("out.csv").read_text() == "earlier"
    assert sorted(path.name for path in Path().iterdir()) == ["data", "data.gramfit", "out.csv"]


@pytest.mark.parametrize(
    ("training", "early", "late"), [("2.5", "1.234", "1,5"), ("25/01/2024", "01/02/2024", "02/25/2024")]
)
def test_cell_that_contradicts_format_of_earlier_chunks_is_rejected(run_cli, training, early, late):
    Path("train.csv").write_text("x\ty\n" + f"{training}\t1.5\n{early}\t2.5\n" * 5)
    run_fit(run_cli, "train.csv", *LINEAR, "--task", "regression")
    Path("new.csv").write_text("x\tz\n" + f"{early}\tk\n" * 5000 + f"{late}\tk\n" * 5000)
    completed = run_cli("predict", "train.gramfit", "new.csv")
    assert completed.code == 1
    assert "line 5002" in completed.err


def test_late_non_ascii_text_is_decoded_and_mixed_encodings_are_rejected(run_cli, frame):
    text = frame.to_csv(index=False)
    Path("data").write_bytes(text.encode("cp1252"))
    assert "town=Borås" in run_fit(run_cli, "data", *LINEAR, "--stream", "--encoding", "cp1252")["weights"]
    Path("data").write_bytes(text.replace("Lund", "Växjö").encode().replace("å".encode(), b"\xe5"))
    assert "line 3999: this is not utf-8" in run_cli("fit", "data", *LINEAR, "--stream").err


def test_test_rows_do_not_leak_into_evaluated_model(run_cli):
    """Duplicates, groups and categories would each let a model memorize these random targets."""
    rng = np.random.default_rng(0)
    patient = np.arange(ROW_COUNT) % 150
    columns = {"patient": patient, "ward": [f"w{index}" for index in patient], "y": rng.normal(size=150)[patient]}
    pd.DataFrame({"x": rng.normal(size=ROW_COUNT)} | columns).to_csv("data", index=False)
    assert run_fit(run_cli, "data", *LINEAR, "--stream")["test_score"] > 0.99
    grouped = run_fit(run_cli, "data", *LINEAR, "--stream", "--group", "patient")
    assert grouped["train_score"] > 0.99
    assert grouped["test_score"] < 0.1
    unique_rows = pd.DataFrame(rng.normal(size=(60, 41))).add_prefix("c").round(2)
    pd.concat([unique_rows] * 10).to_csv("copies", index=False)
    assert run_fit(run_cli, "copies", *LINEAR, "--stream")["test_score"] < 0


def test_ordered_rows_are_tested_on_the_last_fifth(run_cli, frame):
    frame.loc[3200:, "y"] += 10
    actual = run_fit(run_cli, save_table(frame, "csv"), *LINEAR, "--stream", "--ordered", "--drop", "day")
    assert actual["test_error"] == pytest.approx(10, rel=0.05)
    assert actual["train_error"] < 1


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_streamed_nystroem_model_matches_in_memory_model(run_cli, frame, task):
    frame = frame.dropna(subset="y").drop(columns="day")
    if task == "classification":
        frame = frame.assign(y=np.where(frame["y"] > 1, "high", "low")).sort_values("y").drop(columns="n")
        frame.iloc[-1, -1] = "rare"
    settings = ("--alpha", 0.1) if task == "regression" else ("-C", 10, "--no-calibration")
    arguments = save_table(frame, "csv"), *SMALL_NYSTROEM, "--gamma", 0.1, *settings
    streamed, in_memory = (run_fit(run_cli, *arguments, f"--{mode}", "-o", mode) for mode in ("stream", "no-stream"))
    assert streamed["approximate"]
    assert streamed["test_score"] > 0.9
    assert streamed["certificate"]["rows"] == len(frame)
    assert streamed["certificate"]["primal"] == pytest.approx(in_memory["certificate"]["primal"], rel=1e-3)
    streamed = gramfit.load("stream")
    in_memory = gramfit.load("no-stream")
    np.testing.assert_array_equal(streamed.estimator.components_, in_memory.estimator.components_)
    if task == "regression":
        np.testing.assert_allclose(streamed.predict(frame), in_memory.predict(frame), atol=1e-7)
    else:
        assert streamed.target.labels == ["high", "low", "rare"]
        assert np.mean(streamed.predict(frame) == in_memory.predict(frame)) > 0.995


@pytest.mark.parametrize("target", ["y", "town"])
def test_nystroem_model_is_reported_as_approximate_in_every_output(run_cli, frame, target):
    data = save_table(frame.iloc[2000:3000, 1:].drop(columns="day"), "csv")
    completed = run_cli("fit", data, "-t", target, *SMALL_NYSTROEM, "--report", "page.html")
    assert "Approximate" in completed.out
    assert "It is an approximate model" in Path("page.html").read_text()
    assert "Approximate" in run_cli("inspect", "data.gramfit").out
    assert run_json(run_cli, "inspect", "data.gramfit")["approximate"]
    assert run_json(run_cli, "evaluate", "data.gramfit", data)["test_score"] > 0.9
    if target == "y":
        assert "--epsilon" in run_cli("predict", "data.gramfit", data, "--intervals").err
    else:
        assert run_predict(run_cli, "data.gramfit", data, "--probabilities")["P(Lund)"].mean() == pytest.approx(
            0.5, abs=0.05
        )


@pytest.mark.parametrize("target", ["y", "town"])
def test_evaluate_with_batched_sums_matches_stored_rows(run_cli, frame, target, monkeypatch):
    data = save_table(pd.concat([frame.drop(columns="day")] * 3), "parquet")
    run_fit(run_cli, data, "-t", target, *SMALL_NYSTROEM, "--stream", "-C", 1, "--gamma", 0.2)
    stored = run_json(run_cli, "evaluate", "data.gramfit", data)
    monkeypatch.setattr(metrics, "_MAX_RETAINED_ROWS", 100)
    batched = run_json(run_cli, "evaluate", "data.gramfit", data)
    assert batched.pop("generalisation_error") == pytest.approx(stored.pop("generalisation_error"), rel=0.15)
    assert batched == pytest.approx(stored)


def test_predict_streams_standard_input_and_libsvm_text(run_cli, frame, monkeypatch):
    lines = [f"{y} 1:{a} 2:{b}\n" for y, a, b in frame[["y", "a", "b"]].dropna().to_numpy()]
    Path("data").write_text("".join(lines))
    run_fit(run_cli, "data", *LINEAR)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress("".join(lines).encode()))))
    expected = gramfit.load("data.gramfit").predict(frame.dropna()[["a", "b"]].to_numpy())
    np.testing.assert_allclose(run_predict(run_cli, "data.gramfit", "-")["label"], expected, atol=1e-9)
    for line in "1 1:x\n", "1 9:1\n":
        Path("bad").write_text("".join([*lines[:3000], line]))
        assert "bad, line 3001: " in run_cli("predict", "data.gramfit", "bad").err


def test_table_larger_than_memory_is_streamed_or_rejected_before_fitting(run_cli, frame, monkeypatch):
    data = save_table(frame, "csv")
    frame.to_excel("book.xlsx", index=False)
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 2**22)
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)  # the default exceeds the simulated limit
    assert "Streamed        Held whole, data needs about" in run_cli("fit", data, *LINEAR).out
    for arguments, remedy in [
        (("fit", data, "--model", "svm"), "--model nystroem"),
        (("fit", data, "--report", "page.html"), "no --report"),
        (("curve", data), "sample"),
        (("fit", "book.xlsx"), "as CSV"),
    ]:
        completed = run_cli(*arguments)
        assert (completed.code, completed.out) == (1, "")
        assert "MB, and this process may use 1 MB" in completed.err
        assert remedy in completed.err


def test_mismatched_partition_and_output_inside_input_directory_are_rejected(run_cli, frame):
    data = save_table(frame, "directory")
    run_fit(run_cli, data, "-t", "y", *LINEAR)
    assert "a partition of the input" in run_cli("predict", "data.gramfit", data, "-o", data / "out.csv").err
    frame.rename(columns={"b": "c"}).to_csv(data / "part-11", index=False)
    assert "part-11 has no column 'b'" in run_cli("fit", data, "-t", "y", *LINEAR).err


@pytest.mark.parametrize("unlabeled_count", [0, 200])
def test_streamed_search_groups_duplicates_with_or_without_unlabeled_rows(run_cli, monkeypatch, unlabeled_count):
    """The columns have so few values that the holdout has no groups, which leaves the grouping to the search."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(5, size=(2, 800))
    y = a * b + rng.normal(size=800)
    y[:unlabeled_count] = np.nan
    pd.DataFrame({"a": a, "b": b, "y": y}).to_csv("data", index=False)
    find_duplicate_groups = Mock(wraps=nystroem_search.find_duplicate_groups)
    monkeypatch.setattr(nystroem_search, "find_duplicate_groups", find_duplicate_groups)
    actual = run_fit(run_cli, "data", *SMALL_NYSTROEM, "--stream")
    assert actual["rows_used"] == 800 - unlabeled_count
    find_duplicate_groups.assert_called_once()


def test_streamed_nystroem_model_is_evaluated_with_final_landmarks(run_cli):
    """The rows are too many for the fit's sample. With so few landmarks, each sample of them has a different error."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 12_000))
    pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) * b}).to_parquet("data")
    actual = run_fit(run_cli, "data", "--basis", 8, "--stream")
    assert actual["streamed"]["passes"] == 8
    assert actual["certificate"]["violation"] < 1e-9
    assert actual["test_score"] == pytest.approx(
        run_json(run_cli, "evaluate", "data.gramfit", "data")["test_score"], abs=0.1
    )
