"""Counts what code would ask of a GPU, by running it on meta tensors, and prices that for an H100."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from quant.formats.kernels.gpu import launch

# What an H100 sustains, which is well under its data sheet. With these, a bare pass comes to what one measures.
FLOPS_16_BIT, FLOPS_32_BIT, FLOPS_FACTORING = 600e12, 40e12, 10e12
BYTES_PER_S, HOST_BYTES_PER_S = 2.5e12, 10e9
LAUNCH_S, TRITON_LAUNCH_S, HOST_READ_S = 10e-6, 40e-6, 50e-6
ROUNDING_S_PER_COLUMN = 5e-6  # a chain of dependent loads
SORT_PASSES = 8  # over the keys and their indices

_CONTAINERS = (tuple, list, dict)
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_weight_int4pack_mm"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}  # these read only what they return


@dataclass
class Costs:
    """What was asked of the device."""

    operations: float = 0
    launches: float = 0
    """Of Triton kernels."""
    bytes_moved: float = 0
    host_reads: float = 0
    bytes_uploaded: float = 0
    seconds: float = 0
    """The sum of each step's slowest part: its launch, its memory traffic or its arithmetic."""
    peak_bytes: float = 0


class _Attention(torch.autograd.Function):
    """Keeps for the backward pass what a kernel would: its operands, its result, and any scores."""

    @staticmethod
    def forward(ctx: Any, fused: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape = (*query.shape[:-1], key.shape[-2])
        # The math kernel has the scores, their softmax and a masked copy of it at once, in float32.
        scores = [] if fused else [query.new_empty(shape, dtype=torch.float32) for _ in range(3)]
        ctx.save_for_backward(query, key, value, result := torch.empty_like(query), *scores[:2])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *map(torch.empty_like, ctx.saved_tensors[:3])


class Counter(TorchDispatchMode):
    """Stands between torch and meta tensors. A read by the host gets ones, or zeros if it is of integers."""

    def __init__(self) -> None:
        super().__init__()
        self.costs, self._live_bytes = Costs(), 0
        self._live: weakref.WeakSet[Any] = weakref.WeakSet()
        self._layouts: dict[Any, Any] = {}
        self.has_flash = True
        """Only flash attention takes grouped queries, and only in 16 bits."""

    def take(self) -> Costs:
        """The costs since the last call."""
        costs, self.costs = self.costs, Costs(peak_bytes=self._live_bytes)
        return costs

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with (
            mock.patch.object(launch, "launch", self._launch),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", self._attention),
            mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
            self,
        ):
            yield

    def _launch(self, kernel: Any, grid: Any, device: Any, *arguments: Any, **options: Any) -> None:
        tensors, serial = _on_device((arguments, options)), 0.0
        if kernel.__name__ == "rounding_kernel":  # it touches one block of each operand
            tensors, serial = [arguments[0]] * 6, arguments[0].shape[-2] * ROUNDING_S_PER_COLUMN
        self.costs.launches += 1
        self._charge(tensors, max(serial, TRITON_LAUNCH_S))

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        self.costs.operations += 1
        self._charge(
            [query, query, key, value], max(LAUNCH_S, 4 * query.numel() * key.shape[-2] / FLOPS_16_BIT)
        )
        fused = query.shape[1] == key.shape[1] or (self.has_flash and query.element_size() == 2)
        return _Attention.apply(fused, query, key, value)

    def _charge(self, tensors: list[Tensor], at_least_s: float) -> None:
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        self.costs.bytes_moved += moved
        self.costs.seconds += max(at_least_s, moved / BYTES_PER_S)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # torchao's tensors come back as the plain ones inside them
        if _is_composite(func):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        inputs, target = _on_device((args, kwargs)), torch.device(kwargs.get("device") or "meta").type
        if func.is_view or not (inputs or ("device" in kwargs and target == "meta")):
            return func(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal") or (name == "copy_" and args[0].is_cpu):
            if (
                name == "copy_" and args[0].ndim <= 2
            ):  # scores are looked at, and hidden states only come back
                args[0].fill_(1)
            return self._read(name, inputs[-1], args[0])
        if target == "cpu":
            host = torch.ones((), dtype=kwargs.get("dtype") or args[0].dtype).expand(args[0].shape)
            return self._read(name, args[0], host) if name == "_to_copy" else func(*args, **kwargs)

        result = self._result(func, args, kwargs)
        outputs = _on_device(result)
        self._allocated(outputs)
        if name not in _ALLOCATIONS:
            uploaded = sum(t.nbytes for t in _leaves(args) if isinstance(t, Tensor) and t.is_cpu and t.ndim)
            self.costs.operations += 1
            self.costs.bytes_uploaded += uploaded
            self.costs.seconds += uploaded / HOST_BYTES_PER_S
            read = [*outputs, *inputs[1:]] if name in _LOOKUPS else inputs
            passes = SORT_PASSES if name == "sort" else 1
            self._charge([*read, *outputs] * passes, max(LAUNCH_S, _arithmetic_s(name, inputs, outputs)))
        return result

    def _read(self, name: str, source: Tensor, host: Tensor) -> Any:
        self.costs.host_reads += 1
        self.costs.seconds += HOST_READ_S + (name != "equal") * source.nbytes / HOST_BYTES_PER_S
        if name == "_local_scalar_dense":
            return True if source.dtype == torch.bool else 1.0 if source.is_floating_point() else 0
        return True if name == "equal" else host

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Many meta kernels are slow Python, so the layout of a result is worked out once for like arguments."""
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func.overloadpacket.__name__ == "_weight_int4pack_mm":  # its meta kernel insists on CUDA
            return args[0].new_empty(len(args[0]), args[3].shape[1])
        key = (func, *map(_layout, _leaves((args, kwargs))))
        if func.overloadpacket.__name__ != "_unsafe_view" and key in self._layouts:
            size, stride, dtype = self._layouts[key]
            return torch.empty_strided(size, stride, dtype=dtype, device="meta")
        if isinstance(result := func(*args, **kwargs), Tensor):
            self._layouts[key] = _layout(result)
        return result

    def _allocated(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._live:
                self._live.add(storage)
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.costs.peak_bytes = max(self.costs.peak_bytes, self._live_bytes)

    def _freed(self, size: int) -> None:
        self._live_bytes -= size


@functools.cache
def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _leaves(values: Any) -> list[Any]:
    """Flattens an operation's arguments or results. Torch's own `tree_leaves` would take a third of the time."""
    if isinstance(values, dict):
        values = list(values.values())
    if not isinstance(values, _CONTAINERS):
        return [values]
    found = []
    for value in values:
        found += _leaves(value) if isinstance(value, _CONTAINERS) else [value]
    return found


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in _leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _layout(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else (type(value), value)


def _arithmetic_s(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> float:
    if name in _PRODUCTS:
        left = inputs[1 if "add" in name else 0]
        rate = FLOPS_16_BIT if left.element_size() == 2 and "int4" not in name else FLOPS_32_BIT
        return 2 * outputs[0].numel() * left.shape[-1] / rate
    if name == "linalg_cholesky_ex":
        return inputs[0].numel() * inputs[0].shape[-1] / 3 / FLOPS_FACTORING
    return 0.0
