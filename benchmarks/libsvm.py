"""gramfit's svm-train, svm-predict and svm-scale against LIBSVM's, as whole processes with default options."""

import gzip
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ENVIRONMENT, is_selected, measure_best_time, print_table, report_target

# The training file and the test file of each case.
CASES = {"a9a": ("a9a.gz", "a9a.t.gz"), "heart_scale": ("heart_scale", "heart_scale")}
TOOL_ARGUMENTS = {
    "svm-train": ["train", "model"],
    "svm-predict": ["test", "model", "out"],
    "svm-scale": ["-l", "0", "train"],
}


def copy_decompressed(source, destination):
    content = source.read_bytes()
    destination.write_bytes(gzip.decompress(content) if source.suffix == ".gz" else content)


def measure_tools(command_prefix, directory):
    """Return the seconds by tool, and the accuracy that svm-predict prints."""
    outputs = {}

    def run_tool(tool):
        command = [*command_prefix, tool, *TOOL_ARGUMENTS[tool]]
        outputs[tool] = subprocess.run(command, cwd=directory, env=ENVIRONMENT, capture_output=True, check=True).stdout

    if command_prefix:  # gramfit compiles on its first run
        for tool in TOOL_ARGUMENTS:
            run_tool(tool)
    seconds = {tool: measure_best_time(partial(run_tool, tool)) for tool in TOOL_ARGUMENTS}
    return seconds, re.search(rb"Accuracy = (\S+)", outputs["svm-predict"])[1].decode()


def run_benchmark(data_directory, selected_names):
    if not shutil.which("svm-train"):
        print("\nLIBSVM's programs are not installed, so they are not timed: apt-get install libsvm-tools")
        return
    rows = []
    ratios = {}
    for name, (train_file, test_file) in CASES.items():
        if not is_selected(name, selected_names):
            continue
        with tempfile.TemporaryDirectory() as directory:
            copy_decompressed(data_directory / "libsvm" / train_file, Path(directory, "train"))
            copy_decompressed(data_directory / "libsvm" / test_file, Path(directory, "test"))
            gramfit_seconds, gramfit_accuracy = measure_tools([sys.executable, "-m", "gramfit"], directory)
            peer_seconds, peer_accuracy = measure_tools([], directory)
        ratios[name] = peer_seconds["svm-train"] / gramfit_seconds["svm-train"]
        row = [name]
        for tool in TOOL_ARGUMENTS:
            row += [f"{peer_seconds[tool]:.2f}", f"{gramfit_seconds[tool]:.2f}"]
            if tool == "svm-train":
                row.append(f"{ratios[name]:.3g}")
        rows.append([*row, peer_accuracy, gramfit_accuracy])
    header = ["Case", "Train: LIBSVM", "gramfit", "Ratio", "Predict: LIBSVM", "gramfit", "Scale: LIBSVM", "gramfit"]
    print_table("LIBSVM's tools as whole processes, in seconds", [*header, "Accuracy: LIBSVM", "gramfit"], rows)
    if "a9a" in ratios:
        report_target(f"`gramfit svm-train` on a9a is {ratios['a9a']:.1f}× LIBSVM's; at least 10×", ratios["a9a"] >= 10)
