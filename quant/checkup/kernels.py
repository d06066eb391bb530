"""Checks each compiled kernel against the plain path, as a worker does on its first use."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from quant.algorithms.gptq import HessianFactor
from quant.config.checkup import Result
from quant.errors import DeviceError
from quant.formats.curved import CurvedFormat
from quant.formats.kernels import checks, triton_obstacle, trust
from quant.formats.levels import grouped
from quant.formats.packed import PackedFormat, PackedWeight
from quant.formats.torchao import Int4Weight
from quant.formats.uniform import UniformFormat
from quant.packing import pack

_ROWS, _COLUMNS = 48, 1024
# They reach each branch of both decoding kernels.
_FORMATS: tuple[PackedFormat, ...] = (
    UniformFormat(4),
    UniformFormat(4, 128, has_offset=True),
    UniformFormat(3, 64, has_offset=True),
    UniformFormat(8),
    CurvedFormat(4, function="asinh"),
    CurvedFormat(4, 64, function="asinh"),
    CurvedFormat(6, function="tanh"),
)
_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def checks_of(device: torch.device) -> dict[str, Callable[[], Result]]:
    """Each kernel has a check of its own, so that a crash names it."""
    found = {
        "restoring kernel": partial(_packed, device, False),
        "decoding kernels": partial(_packed, device, True),
    }
    if device.type != "cuda":
        return dict(found)
    if obstacle := triton_obstacle(device):
        return {"kernels": lambda: Result(f"the slower plain path is used, since {obstacle}", "warning")}
    return {
        **found,
        "rounding kernel": partial(_noted, _rounding, device),
        "int4 kernel": partial(_noted, _int4, device),
    }


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _weights(device: torch.device) -> Iterator[PackedWeight]:
    """Every other one has column scales."""
    for number, format in enumerate(_FORMATS):
        groups = grouped(_normal(_ROWS, _COLUMNS), format.group_size)
        parameters = format.covering(*groups.aminmax(dim=-1))
        weight = format.stored(
            _COLUMNS, format.encode(format.nearest(groups, parameters).flatten(1), parameters)
        )
        if number % 2:
            weight.scale_columns(_normal(_COLUMNS).abs() + 0.5)
        yield weight.to(device)


def _packed(device: torch.device, fused: bool) -> Result:
    backend = importlib.import_module(f"quant.formats.kernels.{'gpu' if device.type == 'cuda' else 'cpu'}")
    faults = []
    for weight, dtype in zip(_weights(device), itertools.cycle(_DTYPES)):
        if fused:
            wrong = checks.multiplying(backend, weight, dtype, _normal(_ROWS).to(device, dtype))
        else:
            wrong = checks.restoring(backend, weight, dtype)
        if wrong:
            form = f"{weight.bits}-bit {weight.function or 'uniform'} in groups of {weight.group_size}"
            faults.append(f"for {form} and {dtype} it {wrong}")
    if faults:
        raise DeviceError("; ".join(faults))
    return Result(f"{backend.name()} equals the plain path in {len(_FORMATS)} formats")


def _noted(use: Callable[[torch.device], None], device: torch.device) -> Result:
    notes: dict[str, str] = {}
    with trust.noting(notes):
        use(device)
    if notes:
        raise DeviceError(" ".join(notes.values()))
    return Result("triton equals the plain path")


def _rounding(device: torch.device) -> None:
    matrix, factor = _normal(_ROWS, 64).to(device), HessianFactor.of(torch.eye(64, device=device))
    for format, scale in ((_FORMATS[0], None), (_FORMATS[-1], matrix[:1].abs() + 0.5)):
        factor.round(matrix, format.levels(format.covering(*matrix[:, None].aminmax(dim=-1))), 64, scale)


def _int4(device: torch.device) -> None:
    codes = torch.randint(
        16, (_ROWS, _COLUMNS), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    parts = {"codes": pack(codes, 4), "scale_and_zero": _normal(_COLUMNS // 128, _ROWS, 2).bfloat16()}
    weight = Int4Weight.from_portable(_ROWS, _COLUMNS, 4, 128, **{k: v.to(device) for k, v in parts.items()})
    weight.restore_as(torch.bfloat16)
