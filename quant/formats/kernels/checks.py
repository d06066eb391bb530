"""Compares kernels with the plain path on small inputs. Each check returns how they differ, or None."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from quant.formats.kernels.operands import Packed

Rounder = Callable[[Any], Callable[[int, Tensor], None]]
"""From a `quant.algorithms.gptq.Columns` to the function that rounds its blocks."""

_ROWS = 16
_SLACK = 2e-4  # of a row's largest weight. It allows for curves, and is a fortieth of an 8-bit step
_ROUNDED_ROWS, _ROUNDED_BLOCK = 48, 64


def difference(found: Tensor, expected: Tensor, slack: Tensor | float = 0.0) -> str | None:
    """Allows for the rounding and saturation of `found`'s type. Values that should not be finite are not judged."""
    kind, expected = torch.finfo(found.dtype), expected.float()
    judged, expected = expected.isfinite(), expected.clamp(-kind.max, kind.max)
    gap = (found.float().clamp(-kind.max, kind.max) - expected).abs()
    wrong = judged & ~(gap <= slack + 2 * kind.eps * (expected.abs() + kind.tiny))
    return _counted(wrong)


def _counted(wrong: Tensor) -> str | None:
    count = int(wrong.sum())
    return f"gives wrong values ({count:,} of {wrong.numel():,} in its check)" if count else None


def _sample(weight: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """A few rows from the first to the last: their indices, their plain values, and the slack of each."""
    rows = (
        torch.linspace(0, weight.rows - 1, min(_ROWS, weight.rows), device=weight.codes.device).round().long()
    )
    plain = weight.restore_rows(rows)
    return rows, plain, _SLACK * plain.abs().amax(dim=1)


def restoring(backend: ModuleType, weight: Packed, dtype: torch.dtype) -> str | None:
    """Checks on the layer itself, so that the very code runs which the layer will use, and no other is compiled."""
    rows, plain, slack = _sample(weight)
    return difference(backend.restore(weight, 0, weight.rows, dtype)[rows], plain, slack[:, None])


def multiplying(backend: ModuleType, weight: Packed, dtype: torch.dtype, bias: Tensor | None) -> str | None:
    """The same for the product with two random tokens, whose norms are about 1."""
    rows, plain, slack = _sample(weight)
    x = torch.randn(2, weight.columns, generator=torch.Generator().manual_seed(0), device="cpu")
    x = (x / weight.columns**0.5).to(plain.device, dtype)
    expected = torch.stack([(plain * token).sum(dim=1) for token in x])  # a matrix product may be in TF32
    if bias is not None:
        expected, slack = expected + bias[rows], slack + 1e-6 * bias[rows].float().abs()
    return difference(backend.multiply(weight, x, bias)[:, rows], expected, slack)


def rounding_variant(columns: Any) -> tuple[int, int, int, int]:
    """The experts, the codes, the codebook's axes and the column scales' rows, with 2 for several."""
    scales = 0 if columns.column_scale is None else min(2, columns.column_scale.shape[-1])
    return 2 * (columns.weight.ndim > 2), columns.codebook.shape[-1], columns.codebook.ndim, scales


def rounding(kernel: Rounder, plain: Rounder, like: Any) -> str | None:
    """Rounds two blocks of a made-up matrix of the same variant.

    All its numbers are short binary fractions, so that float32 is exact, and the paths must agree even on ties.
    """
    experts, codes, axes, scales = rounding_variant(like)
    front, rows, width = (experts,) * bool(experts), _ROUNDED_ROWS, 2 * _ROUNDED_BLOCK
    generator = torch.Generator().manual_seed(0)

    def whole(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, device="cpu").to(like.weight.device)

    codebook = whole(1, 2, *((*front, 2, rows) if axes > 1 else ()), codes).cumsum(-1) - 3 * codes // 4
    given = like._replace(
        weight=whole(-3 * codes, 3 * codes, *front, width, rows) / 4,
        carry=whole(-1, 1, *front, width, width) / 16,
        groups=whole(0, 1, *front, width),
        codebook=codebook.float(),
        scale=2.0 ** whole(0, 1, *front, 2, rows) * (2 * whole(0, 1, *front, 2, rows) - 1),
        offset=whole(-2, 2, *front, 2, rows) / 2,
        column_scale=2.0 ** whole(0, 1, *front, width, rows if scales > 1 else 1) if scales else None,
    )
    results = []
    for rounder in (kernel, plain):
        empty = torch.zeros_like(given.weight)
        results.append(columns := given._replace(errors=empty, codes=empty.to(torch.uint8)))
        round_block = rounder(columns)
        for start in range(0, width, _ROUNDED_BLOCK):
            round_block(start, given.weight[..., start : start + _ROUNDED_BLOCK, :].clone())
    found, expected = results
    return _counted((found.codes != expected.codes) | (found.errors != expected.errors))
