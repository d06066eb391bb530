"""A pretend CUDA device. It computes on the CPU, takes the GPU's branches of our code, and refuses what CUDA would.

    with pretend_cuda():
        row = Session("cuda").run(trial, data, calibration)

    python -m tests.pretend_cuda run --model DIR --method gguf,type=Q4_K_M,tune=2 --in-process

It has no memory, speed or rounding of its own, and other threads and processes do not see it. Triton's kernels have
stand-ins in `kernels.py`. With TRITON_INTERPRET=1 the real ones run, slowly.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils import checkpoint

from orchestrator.planning import machine
from quant.formats import kernels as product_kernels
from quant.formats.kernels import trust
from tests.pretend_cuda import tensors

NAME = "Pretend GPU"
_OURS = ("quant", "orchestrator", "tests", "benchmarks")


def _is_available():
    """Only to our own code, since libraries would remember it, and would load CUDA's parts of themselves."""
    return sys._getframe(1).f_globals["__name__"].partition(".")[0] in _OURS


def _cuda_functions(capability, memory_bytes):
    def always(answer=None):
        return lambda *_, **__: answer

    idle = ("synchronize", "empty_cache", "reset_peak_memory_stats", "set_sync_debug_mode")
    return {
        **dict.fromkeys(idle, always()),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "max_memory_reserved"), always(0)),
        "is_available": _is_available,
        "is_current_stream_capturing": always(False),
        "get_device_capability": always(capability),
        "get_device_properties": always(SimpleNamespace(name=NAME, total_memory=memory_bytes)),
        "mem_get_info": always((memory_bytes, memory_bytes)),
        # What is captured runs at once, and a replay does nothing.
        "graph": always(contextlib.nullcontext()),
        "CUDAGraph": type("CUDAGraph", (), {"replay": always()}),
    }


def _forget():
    product_kernels.triton_obstacle.cache_clear()
    trust.forget()


@contextlib.contextmanager
def pretend_cuda(capability=(9, 0), memory_bytes=80 * 10**9):
    """Within this, this thread has one CUDA device. Where there is a real one, our caches would mix the two."""
    triton = pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    from tests.pretend_cuda import kernels

    with (
        mock.patch.multiple(torch.cuda, **_cuda_functions(capability, memory_bytes)),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", tuple, create=True),
        mock.patch.object(torch, "Generator", tensors.Generator),
        mock.patch.object(torch.Tensor, "_make_wrapper_subclass", staticmethod(tensors.make_wrapper)),
        # It compares devices, of which it reads some inside an operation, where all are the CPU.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=torch.Tensor.size),
        mock.patch.object(machine, "visible_gpus", return_value=(machine.Gpu(NAME, memory_bytes),)),
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock()),
        mock.patch("quant.formats.kernels.gpu.launch.launch", kernels.launch),
        kernels.int4_operators(),
        tensors.Placement(),
    ):
        _forget()
        try:
            yield
        finally:
            _forget()
