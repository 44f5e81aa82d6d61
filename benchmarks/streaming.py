"""Tables larger than memory: whole processes under a 1 GB memory limit. Linux only."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from harness import ENVIRONMENT, MEGABYTE, is_selected, print_table, report_target, run_in_subprocess
from polars.io.plugins import register_io_source

MEMORY_LIMIT = 1024 * MEGABYTE
ROW_COUNTS = (5_000_000, 50_000_000)
CHUNK_ROWS = 1_000_000
AGREEMENT_ROWS = 1_000_000
BASIS_SIZE = 100
DISK_BYTES_PER_ROW = 110  # both input files and the predictions
FIT_OPTIONS = {"neuron": ["--model", "linear"], "nystroem": ["--model", "nystroem", "--basis", str(BASIS_SIZE)]}


class ProcessResult(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: bytes


def write_table(path, row_count):
    """Write three numeric columns, one with missing values, a categorical column and a noisy target."""

    def generate_chunks(*_):
        rng = np.random.default_rng(0)
        for start in range(0, row_count, CHUNK_ROWS):
            count = min(CHUNK_ROWS, row_count - start)
            a, b, c = rng.normal(size=(3, count)).round(4)
            town_codes = rng.integers(3, size=count)
            y = (2 * a - b + np.sin(2 * c) + town_codes + 0.3 * rng.normal(size=count)).round(4)
            b = pl.Series(np.where(rng.random(count) < 0.01, np.nan, b)).fill_nan(None)
            towns = pl.Series(["Lund", "Oslo", "Bern"]).gather(town_codes)
            yield pl.DataFrame({"a": a, "b": b, "c": c, "town": towns, "y": y})

    frame = register_io_source(generate_chunks, schema=next(generate_chunks()).schema)
    if path.endswith(".csv"):
        frame.sink_csv(path)
    else:
        frame.sink_parquet(path)


def measure_command(arguments, *, limit_memory=True):
    """Run one gramfit process. With `limit_memory`, its allocations fail above MEMORY_LIMIT."""
    set_limit = (
        partial(resource.setrlimit, resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)) if limit_memory else None
    )
    command = [sys.executable, "-m", "gramfit", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=set_limit
    ) as process:
        stdout = process.stdout.read()
        stderr = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed: {stderr.decode()}")
    return ProcessResult(time.perf_counter() - start, 1024 * usage.ru_maxrss, stdout)


def parse_weights(result):
    return np.array(list(json.loads(result.stdout)["weights"].values()))


def measure_weight_difference(directory):
    """Return the maximum relative difference between the linear model's streamed and in-memory weights.

    This also writes the Nyström model small.gramfit, which the "predict" case uses.
    """
    path = directory / "small.csv"
    run_in_subprocess(write_table, path=str(path), row_count=AGREEMENT_ROWS)
    fit_arguments = ["fit", path, "--json", "-o", directory / "small.gramfit"]
    linear_arguments = [*fit_arguments, *FIT_OPTIONS["neuron"]]
    streamed = parse_weights(measure_command([*linear_arguments, "--stream"]))
    in_memory = parse_weights(measure_command([*linear_arguments, "--no-stream"], limit_memory=False))
    measure_command([*fit_arguments, *FIT_OPTIONS["nystroem"], "--stream"])  # so that no timing includes compilation
    return np.abs(streamed - in_memory).max() / np.abs(in_memory).max()


def measure_cases(directory, file_format, row_count, selected_names):
    """Return a ProcessResult for each selected case. The fits have no --stream, as they must select it themselves."""
    names = [
        name
        for name in (*FIT_OPTIONS, "predict")
        if is_selected(name, selected_names) or is_selected(f"{name}-{file_format}", selected_names)
    ]
    if not names:
        return {}
    path = directory / f"rows.{file_format}"
    run_in_subprocess(write_table, path=str(path), row_count=row_count)
    results = {}
    for name in names:
        if name == "predict":
            output_path = directory / "out.csv"
            results[name] = measure_command(["predict", directory / "small.gramfit", path, "-o", output_path])
            output_path.unlink()
        else:
            output_path = directory / "model.gramfit"
            results[name] = measure_command(["fit", path, *FIT_OPTIONS[name], "--json", "-o", output_path])
    path.unlink()
    return results


def format_passes_and_score(name, result):
    if name == "predict":
        return ["1", ""]
    summary = json.loads(result.stdout)
    return [str(summary["streamed"]["passes"]), f"{summary['test_score']:.4f}"]


def run_benchmark(data_directory, selected_names):
    small_row_count, large_row_count = ROW_COUNTS
    rows = []
    peaks = []
    time_ratios = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        required_bytes = DISK_BYTES_PER_ROW * large_row_count
        if shutil.disk_usage(directory).free < required_bytes:
            print(
                f"\nStreaming needs {required_bytes / 2**30:.0f} GB in {directory.parent}. Set TMPDIR to a larger disk."
            )
            return
        difference = measure_weight_difference(directory)
        for file_format in ("parquet", "csv"):
            small_results = measure_cases(directory, file_format, small_row_count, selected_names)
            large_results = measure_cases(directory, file_format, large_row_count, selected_names)
            for name, large_result in large_results.items():
                row = [name, file_format]
                for result in (small_results[name], large_result):
                    peaks.append(result.peak_bytes)
                    row += [f"{result.seconds:.1f}", f"{result.peak_bytes / MEGABYTE:.0f}"]
                time_ratio = large_result.seconds / small_results[name].seconds
                time_ratios.append(time_ratio)
                rows.append([*row, f"{time_ratio:.1f}×", *format_passes_and_score(name, large_result)])
    size_header = [f"{row_count / 1e6:g}M rows, {unit}" for row_count in ROW_COUNTS for unit in ("s", "peak MB")]
    title = (
        "Streaming under a 1 GB cap: whole processes; "
        f"the Nyström model, which also predicts, has a basis of {BASIS_SIZE}"
    )
    print_table(title, ["Case", "File", *size_header, "Growth", "Passes", "Test R²"], rows)
    description = f"Streamed and in-memory weights differ by {difference:.1e} on {AGREEMENT_ROWS:,} rows; under 1e-9"
    report_target(description, difference < 1e-9)
    if rows:
        report_target(f"The highest peak is {max(peaks) / MEGABYTE:.0f} MB; under 1,024", max(peaks) < MEMORY_LIMIT)
        row_ratio = large_row_count / small_row_count
        max_time_ratio = 1.2 * row_ratio
        description = (
            f"{row_ratio:g}× the rows take up to {max(time_ratios):.1f}× the time; at most {max_time_ratio:g}×"
        )
        report_target(description, max(time_ratios) <= max_time_ratio)
