"""How many bytes a model holds."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def held_bytes(*modules: nn.Module) -> int:
    """The bytes of every tensor that the modules keep, registered or not. Tied tensors count once."""
    sizes = {
        (plain.device, plain.data_ptr()): plain.numel() * plain.element_size()
        for root in modules
        for module in root.modules()
        for tensor in _tensors(vars(module))
        for plain in _plain(tensor)
    }
    return sum(sizes.values())


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _plain(tensor: Tensor) -> Iterator[Tensor]:
    """torchao's tensors report the unquantized shape and type; their bytes are in the tensors inside them."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor


def reset_cuda_peaks(device: torch.device) -> None:
    """Leaves the allocator with live tensors only, and starts its peaks afresh."""
    torch.cuda.synchronize(device)
    # cuBLAS keeps a workspace for each stream that it ever ran on, so earlier trials would be counted.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def cuda_peaks(device: torch.device) -> tuple[int, int]:
    """The most bytes allocated and reserved since `reset_cuda_peaks`."""
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
