"""A full disk or a signal preserves existing files, and an interrupted search resumes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli.helpers import FIXED_PARAMETERS, run_fit, write_table, y, y_regression

from gramfit.model_selection.task_runner import Checkpoint

resource = pytest.importorskip("resource")


def list_file_names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("command", [("fit", "data.csv", *FIXED_PARAMETERS), ("predict", "data.gramfit", "data.csv")])
def test_full_disk_preserves_existing_output_and_leaves_no_temporary_file(run_cli, command):
    write_table("data.csv", t=y_regression)
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    assert run_cli(*command, "-o", "out").code == 0
    previous_content = Path("out").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_content) // 2, limits[1]))
    try:
        completed = run_cli(*command, "-o", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert completed.code == 1
    assert "Cannot write out: File too large" in completed.err
    assert Path("out").read_bytes() == previous_content
    assert list_file_names() == ["data.csv", "data.gramfit", "out"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_signal_during_predict_preserves_existing_output(run_cli, signal_number):
    write_table("data.csv", t=y_regression)
    run_fit(run_cli, "data.csv", "--model", "linear")
    Path("out").write_text("earlier")
    script = (
        "from gramfit.io import reader; reader.get_chunk_bytes = lambda: 4096; import gramfit.cli.main as m; m.main()"
    )
    command = [sys.executable, "-c", script, "predict", "data.gramfit", "-", "-o", "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"a,b\n" + b"1.5,2.5\n" * 5000)  # the pipe stays open, so the command cannot finish
        process.stdin.flush()
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob(".gramfit-*")):
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert process.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert Path("out").read_text() == "earlier"
    assert signal_number == signal.SIGKILL or list_file_names() == ["data.csv", "data.gramfit", "out"]


def test_sigkill_during_save_preserves_existing_model(run_cli):
    write_table("data.csv", t=y_regression)
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    previous_content = Path("data.gramfit").read_bytes()
    script = "import os, gramfit.cli.main as m; os.fsync = lambda _: os.kill(os.getpid(), 9); m.main()"
    command = [sys.executable, "-c", script, "fit", "data.csv", "--model", "linear"]
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == -signal.SIGKILL
    assert Path("data.gramfit").read_bytes() == previous_content


@pytest.mark.parametrize("model", [("--model", "svm", "--kernel", "rbf"), ("--basis", 10)])
def test_interrupted_fit_resumes_from_checkpoint(run_cli, model, monkeypatch):
    write_table("data.csv", y=y)
    arguments = "data.csv", *model, "--ordered", "--no-calibration"
    expected = run_fit(run_cli, *arguments)
    store_result = Checkpoint.store_result
    stored_keys = []

    def store_and_interrupt(checkpoint, key, values):
        store_result(checkpoint, key, values)
        stored_keys.append(key)
        if len(stored_keys) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Checkpoint, "store_result", store_and_interrupt)
    assert run_cli("fit", *arguments, "--checkpoint", "checkpoint", "-j", 1).code == 130
    assert run_fit(run_cli, *arguments, "--checkpoint", "checkpoint") == expected
    assert len(stored_keys) == len(set(stored_keys)) > 3
