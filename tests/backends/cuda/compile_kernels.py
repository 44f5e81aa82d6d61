"""Compiles every Triton kernel for a compute capability, with no GPU: `python compile_kernels.py 90`.

The product's own launch code supplies the arguments, and each launch is replaced by a compilation. It prints one JSON
line for each, with the kernel's name and whether it uses matrix instructions.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from scipy import sparse
from triton.backends.compiler import GPUTarget

from gramfit.backends.cuda import backend as cuda_backend
from gramfit.backends.cuda.decomposition import Request, _Batch
from gramfit.backends.cuda.device import Device
from gramfit.kernels import Laplacian, Polynomial, Radial, Sigmoid


def replace_launches_with_compilation(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    run_kernel = triton.JITFunction.run
    compiled_hashes = set()

    def compile_kernel(function, *arguments, warmup, **keywords):
        compiled = run_kernel(function, *arguments, warmup=True, **keywords)
        if compiled.hash not in compiled_hashes:
            compiled_hashes.add(compiled.hash)
            record = {
                "name": compiled.name,
                "uses_matrix_instructions": "mma" in compiled.asm["ptx"],
                "shared_bytes": compiled.metadata.shared,
            }
            print(json.dumps(record), flush=True)

    triton.JITFunction.run = compile_kernel


def launch_iteration(backend, kernel, X, dtype, sign_group_count):
    matrix = backend.create_kernel_matrix(kernel, X, np.arange(X.shape[0]))
    arrays = torch.zeros(4, 1, len(matrix), dtype=torch.float64)
    request = Request(matrix, dtype, *arrays, 0.0, sign_group_count, 1e-3, np.ones(1), True, lambda *_: True)
    batch = _Batch([request], 2**30)
    batch._restart_selection(1)
    batch._run_iteration()
    batch._shrink_active_sets()


if __name__ == "__main__":
    replace_launches_with_compilation(int(sys.argv[1]))
    cuda_backend.open_device = lambda name: Device(name, torch.device("cpu"), 2**32)
    backend = cuda_backend.CudaBackend("cuda")
    rng = np.random.default_rng(0)
    all_families = Radial() + Radial(1e9) + Polynomial(3) + Laplacian() * Polynomial(2) + Sigmoid()
    launch_iteration(backend, Radial(), rng.normal(size=(2000, 8)), np.float32, 1)
    launch_iteration(backend, Radial(), rng.normal(size=(2000, 100)), np.float64, 2)
    launch_iteration(backend, all_families, rng.normal(size=(20, 100)), np.float32, 2)
    launch_iteration(backend, all_families, sparse.random_array((20, 5000), format="csr", rng=rng), np.float64, 1)
