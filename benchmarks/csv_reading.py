"""Reading and encoding a million rows, against Polars."""

import tempfile
from pathlib import Path

import numpy as np
from harness import measure_best_time, print_table, report_target, run_in_subprocess

ROW_COUNT = 1_000_000
TABLE_KINDS = ("numbers", "with text", "with gaps and dates")


def generate_columns(kind):
    rng = np.random.default_rng(0)
    float_column_count = 9 if kind == "numbers" else 6
    columns = {f"x{index}": rng.normal(size=ROW_COUNT).round(4) for index in range(float_column_count)}
    if kind != "numbers":
        columns["count"] = rng.integers(0, 1000, ROW_COUNT)
        columns["region"] = rng.choice(["north", "south", "east", "west"], ROW_COUNT)
        columns["sector"] = rng.choice(["private", "public", "self-employed"], ROW_COUNT)
    if kind == "with gaps and dates":
        columns["x0"] = np.where(rng.random(ROW_COUNT) < 0.05, "NA", columns["x0"].astype(str))
        columns["x1"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, ROW_COUNT).astype("m8[D]")
    columns["y"] = rng.normal(size=ROW_COUNT).round(3)
    return columns


def measure_reading(kind):
    """Return the seconds for Polars to read the file, and for gramfit to read and encode it."""
    import polars as pl

    from gramfit.io.reader import read_table
    from gramfit.preprocessing.dataset import create_dataset
    from gramfit.preprocessing.encoders import TableEncoder

    def read_and_encode():
        features = create_dataset(read_table(path)).features
        return TableEncoder.fit(features).encode(features)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        pl.DataFrame(generate_columns(kind)).write_csv(path)
        return measure_best_time(lambda: pl.read_csv(path)), measure_best_time(read_and_encode)


def run_benchmark(data_directory, selected_names):
    rows = []
    ratios = []
    for kind in TABLE_KINDS:
        polars_seconds, gramfit_seconds = run_in_subprocess(measure_reading, kind=kind)
        ratio = gramfit_seconds / polars_seconds
        ratios.append(ratio)
        rows.append([kind, f"{polars_seconds:.2f} s", f"{gramfit_seconds:.2f} s", f"{ratio:.1f}×"])
    header = ["Columns", "Polars reads", "gramfit reads and encodes", "Ratio"]
    print_table("A CSV file of a million rows and ten columns", header, rows)
    report_target(f"At most 3× Polars' time, worst {max(ratios):.1f}×", max(ratios) <= 3)
