"""Marks for the tests of `device="cuda"`. With TRITON_INTERPRET=1, its kernels run on CPU tensors."""

import os
from importlib.util import find_spec

import pytest

HAS_CUDA_EXTRA = all(find_spec(name) for name in ("torch", "triton"))
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = HAS_CUDA_EXTRA and not IS_INTERPRETED and __import__("torch").cuda.is_available()

requires_cuda_extra = pytest.mark.skipif(not HAS_CUDA_EXTRA, reason="needs the extra gramfit[cuda]")
requires_cuda = pytest.mark.skipif(
    not (HAS_GPU or (HAS_CUDA_EXTRA and IS_INTERPRETED)),
    reason="needs the extra gramfit[cuda], and a GPU or TRITON_INTERPRET=1",
)
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs the extra gramfit[cuda] and a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
