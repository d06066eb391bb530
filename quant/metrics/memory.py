"""Measures the peak memory that a model takes while it runs."""

import gc
from collections.abc import Callable

import torch
from torch import nn

from quant.models.memory import held_bytes


def watch_peaks(model: nn.Module, device: torch.device) -> Callable[[], tuple[int, int]]:
    """Returns a function that gives the most bytes allocated and reserved from now on for this model.

    What the worker keeps on the GPU for later trials is subtracted. On the CPU, both figures are the size of
    the model's tensors.
    """
    if device.type != "cuda":
        return lambda: (held_bytes(model),) * 2
    gc.collect()
    torch.cuda.synchronize(device)
    # cuBLAS keeps a workspace for every stream that it has run on. Those of earlier trials must not be counted.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    kept = torch.cuda.memory_allocated(device) - held_bytes(model, on_host=False)
    return lambda: (
        torch.cuda.max_memory_allocated(device) - kept,
        torch.cuda.max_memory_reserved(device) - kept,
    )
