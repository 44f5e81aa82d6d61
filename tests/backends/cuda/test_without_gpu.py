"""What must hold on a machine with no GPU, or without the extra."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from devices import requires_cuda_extra

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""
FIT_ON_CUDA = "import gramfit; gramfit.SVC(device='cuda').fit([[0], [1]], [0, 1])"
# The shared memory that one block may use on every card of compute capability 8.0 or later.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True, check=False)


def test_a_missing_extra_is_named():
    result = run_python("-c", f"import sys; sys.modules['triton'] = None; {FIT_ON_CUDA}")
    assert "DeviceError: device='cuda' needs the package" in result.stderr
    assert "[cuda]" in result.stderr


@requires_cuda_extra
def test_a_missing_gpu_is_named():
    assert "DeviceError: device='cuda' needs an NVIDIA GPU" in run_python("-c", FIT_ON_CUDA).stderr


@requires_cuda_extra
@pytest.mark.timeout(300)
@pytest.mark.parametrize("capability", MAX_SHARED_BYTES)
def test_every_kernel_compiles(capability):
    result = run_python(str(Path(__file__).with_name("compile_kernels.py")), str(capability))
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    tile_kernels = {"write_blocks", "accumulate_products"}
    solver_kernels = {"select_working_sets", "update_status", "solve_working_sets", "mark_active_samples"}
    assert {record["name"] for record in records} == tile_kernels | solver_kernels
    assert {record["name"] for record in records if record["uses_matrix_instructions"]} == tile_kernels
    assert max(record["shared_bytes"] for record in records) <= MAX_SHARED_BYTES[capability]
