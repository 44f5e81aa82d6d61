"""Shared benchmark utilities: subprocess isolation, timing, the peer libraries and Markdown output."""

import importlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from importlib import util
from pathlib import Path
from typing import NamedTuple

import numpy as np

HAS_ONEDAL = util.find_spec("sklearnex") is not None
PEERS = ["scikit-learn", "oneDAL f64", "oneDAL f32"] if HAS_ONEDAL else ["scikit-learn"]
# The excluded variables pin OpenBLAS to an older processor's code, which would slow every library.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}
# oneDAL uses AVX-512 on Intel processors only, so gramfit is also timed without it.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
MEGABYTE = 2**20
MAX_REPEATS = 3
REPEAT_BUDGET_SECONDS = 3


class Library(NamedTuple):
    module_name: str
    parameters: dict  # the estimator parameters with which it runs fastest
    dtype: type  # of its input


LIBRARIES = {
    "gramfit": Library("gramfit", {}, np.float64),
    "scikit-learn": Library("sklearn.svm", {"cache_size": 2000}, np.float64),
    "oneDAL f64": Library("sklearnex.svm", {"cache_size": 4000}, np.float64),
    "oneDAL f32": Library("sklearnex.svm", {"cache_size": 4000}, np.float32),
}


def run_in_subprocess(function, extra_environment=None, **arguments):
    """Return `function(**arguments)` from a new process, or None if `measure_best_time` timed out there.

    The arguments and the result must be JSON-serializable.
    """
    command = [sys.executable, __file__, function.__module__, function.__name__, json.dumps(arguments)]
    process = subprocess.run(command, env=ENVIRONMENT | (extra_environment or {}), stdout=subprocess.PIPE, check=False)
    if process.returncode == -signal.SIGALRM:
        return None
    process.check_returncode()
    return json.loads(process.stdout.splitlines()[-1])


def is_selected(name, selected_names):
    """Return whether `--only` selects `name`. Without that option, every name is selected."""
    return not selected_names or name in selected_names


def create_estimator(library, estimator_name, parameters):
    module = importlib.import_module(LIBRARIES[library].module_name)
    return getattr(module, estimator_name)(**LIBRARIES[library].parameters | parameters)


def measure_time(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_best_time(function, timeout=0):
    """Return the minimum time of MAX_REPEATS calls, or of fewer once REPEAT_BUDGET_SECONDS have elapsed.

    A nonzero `timeout` terminates the process with SIGALRM after that many seconds.
    """
    times = []
    signal.alarm(timeout)
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_BUDGET_SECONDS:
        times.append(measure_time(function))
    signal.alarm(0)
    return min(times)


def read_memory_usage(field):
    """Return a field of /proc/self/status in bytes: "VmRSS" is the resident size, and "VmHWM" its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def read_cpu_info():
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def get_cpu_name():
    cpu_info = read_cpu_info()
    matches = [re.search(rf"^{field}\s*: (.*)", cpu_info, re.MULTILINE) for field in ("model name", "cpu family")]
    return ", family ".join(match[1] for match in matches if match) or platform.processor()


def has_avx512():
    return "avx512f" in read_cpu_info()


def format_shape(shape):
    return f"{shape[0]:,} × {shape[1]}"


def format_duration(duration):
    """Format with three significant digits, but without an exponent from 1,000 upward."""
    return f"{duration:.3g}" if duration < 1000 else f"{duration:,.0f}"


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)


def report_target(description, is_met):
    print(f"\n{description}: {'met' if is_met else 'MISSED'}.", flush=True)


if __name__ == "__main__":
    module_name, function_name, arguments_json = sys.argv[1:]
    function = getattr(importlib.import_module(module_name), function_name)
    print(json.dumps(function(**json.loads(arguments_json))))
