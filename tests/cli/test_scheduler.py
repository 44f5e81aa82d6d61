"""--scheduler, against a cluster on loopback."""

import socket
import sys
import time

import numpy as np
import pandas as pd
import pytest
from cli.helpers import FIXED_PARAMETERS, run_fit, run_predict, write_table, y, y_regression

from gramfit.io import reader

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **loopback_options) as cluster:
        yield cluster


def count_tasks(cluster):
    return cluster.scheduler.n_tasks


@pytest.mark.parametrize(
    ("name", "model"), [("data.csv", ("--model", "linear")), ("data.csv.gz", ("--basis", 10, "--gamma", 0.5))]
)
def test_streamed_fit_on_cluster_matches_local_fit(run_cli, cluster, name, model, monkeypatch):
    monkeypatch.setattr(reader, "get_chunk_bytes", lambda: 2048)
    write_table(name, town=np.repeat(["Lund", "Oslo"], [290, 10]), t=y_regression)
    local = run_fit(run_cli, name, *model, "--stream", "-o", "local")
    initial_task_count = count_tasks(cluster)
    remote = run_fit(run_cli, name, *model, "--stream", "-o", "remote", "--scheduler", cluster.scheduler_address)
    assert count_tasks(cluster) > initial_task_count + 2
    assert remote["test_error"] == pytest.approx(local["test_error"], rel=1e-6)
    pd.testing.assert_frame_equal(run_predict(run_cli, "remote", name), run_predict(run_cli, "local", name), atol=1e-7)


def test_cluster_predictions_match_local_predictions(run_cli, cluster):
    write_table("data.csv", y=y)
    run_fit(run_cli, "data.csv", *FIXED_PARAMETERS)
    arguments = ("data.gramfit", "data.csv", "--probabilities")
    initial_task_count = count_tasks(cluster)
    remote = run_predict(run_cli, *arguments, "--scheduler", cluster.scheduler_address)
    assert count_tasks(cluster) > initial_task_count + 2
    pd.testing.assert_frame_equal(remote, run_predict(run_cli, *arguments), atol=1e-9)


def test_unreachable_scheduler_and_missing_dask_fail_before_reading(run_cli, monkeypatch):
    monkeypatch.setattr("gramfit.cli.options.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed_socket:  # bound, so that the port is this test's own, but not listening
        closed_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}"
        start = time.monotonic()
        completed = run_cli("fit", "absent.csv", "--scheduler", address)
    assert completed.code == 1
    assert f"No Dask scheduler responds at '{address}'" in completed.err
    assert time.monotonic() - start < 20
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install 'gramfit[dask]'" in run_cli("fit", "absent.csv", "--scheduler", address).err
