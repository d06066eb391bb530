"""Computes f⁻¹ in Triton for every function of the pool. It avoids libdevice, which Triton's interpreter lacks."""

from typing import Any

import triton
import triton.language as tl

from quant.formats.kernels import series

_EXPM1, _ATANH, _SIN = tl.constexpr(series.EXPM1), tl.constexpr(series.ATANH), tl.constexpr(series.SIN)
_ATAN, _ERFINV = tl.constexpr(series.ATAN), tl.constexpr(series.ERFINV)
_HALF_PI, _HALF_PI_REST = tl.constexpr(series.HALF_PI), tl.constexpr(series.HALF_PI_REST)
_ERFINV_CENTRE = tl.constexpr(series.ERFINV_CENTRE)


@triton.constexpr_function
def _length(items: tuple[Any, ...]) -> int:
    return len(items)


@triton.constexpr_function
def _item(items: tuple[Any, ...], index: int) -> Any:
    return items[index]


@triton.jit
def _polynomial(x: tl.tensor, powers: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(x)
    for index in tl.static_range(_length(powers)):
        total = total * x + _item(powers, index)
    return total


@triton.jit
def _expm1(y: tl.tensor) -> tl.tensor:
    return tl.where(y < 0.34, y * _polynomial(y, _EXPM1), tl.exp(y) - 1.0)


@triton.jit
def _log1p(y: tl.tensor) -> tl.tensor:
    s = y / (y + 2.0)
    return tl.where(y < 0.41, 2.0 * s * _polynomial(s * s, _ATANH), tl.log(1.0 + y))


@triton.jit
def _sin(y: tl.tensor) -> tl.tensor:
    return y * _polynomial(y * y, _SIN)


@triton.jit
def _angle(opposite: tl.tensor, adjacent: tl.tensor) -> tl.tensor:
    """atan(opposite / adjacent)."""
    t = tl.minimum(opposite, adjacent) / tl.maximum(opposite, adjacent)
    angle = t * _polynomial(t * t, _ATAN)
    return tl.where(opposite < adjacent, angle, -angle + _HALF_PI)


@triton.jit
def _asinh(y: tl.tensor) -> tl.tensor:
    return _log1p(y + y * y / (1.0 + tl.sqrt(1.0 + y * y)))


@triton.jit
def _half(y: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """Returns f⁻¹(y) for y ≥ 0, where `name` names f as in `quant.formats.curves`."""
    if name == "square":
        y = tl.sqrt(y)
    elif name == "cube":
        y = tl.where(y > 0, tl.exp(tl.log(tl.maximum(y, 1e-37)) / 3.0), 0.0)
    elif name == "sqrt":
        y = y * y
    elif name == "cbrt":
        y = y * y * y
    elif name == "exp":
        y = _log1p(y)
    elif name == "log":
        y = _expm1(y)
    elif name == "sin":
        y = _angle(y, tl.sqrt((1.0 - y) * (1.0 + y)))
    elif name == "cos":
        y = 2.0 * _angle(tl.sqrt(y), tl.sqrt(2.0 - y))
    elif name == "tan":
        y = _angle(y, tl.zeros_like(y) + 1.0)
    elif name == "sinh":
        y = _asinh(y)
    elif name == "cosh":
        y = 2.0 * _asinh(tl.sqrt(0.5 * y))
    elif name == "tanh":
        y = 0.5 * _log1p(2.0 * y / (1.0 - y))
    elif name == "asin":
        y = _sin(y)
    elif name == "atan":
        y = _sin(y) / _sin(-y + _HALF_PI + _HALF_PI_REST)
    elif name == "asinh":
        e = _expm1(y)
        y = 0.5 * (e + e / (e + 1.0))
    elif name == "acosh":
        e = _expm1(y)
        y = 0.5 * e * e / (e + 1.0)
    elif name == "atanh":
        e = _expm1(2.0 * y)
        y = e / (e + 2.0)
    elif name == "erf":
        y = y * _polynomial(-tl.log((1.0 - y) * (1.0 + y)) - _ERFINV_CENTRE, _ERFINV)
    else:
        tl.static_assert(name == "identity")
    return y


@triton.jit
def inverse(y: tl.tensor, names: tl.constexpr) -> tl.tensor:
    """Returns f⁻¹(y), mirrored to be odd. `names` lists the functions of a composition, outermost first."""
    magnitude = tl.abs(y)
    for index in tl.static_range(_length(names)):
        magnitude = _half(magnitude, _item(names, index))
    return tl.where(y < 0, -magnitude, magnitude)
