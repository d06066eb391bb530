"""Computes f⁻¹ on vectors for every function of the pool, without branches or calls into a maths library."""

import math
from collections.abc import Callable, Sequence

from quant.config.functions import parts
from quant.formats.kernels import series
from quant.formats.kernels.cpu.vector import F32, I32, Value

_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ONE_BITS, _SQRT_HALF_BITS = 0x3F800000, 0x3F3504F3


def _polynomial(x: Value, powers: Sequence[float]) -> Value:
    total = x.like(powers[0])
    for power in powers[1:]:
        total = total.fma(x, power)
    return total


def _exponential(y: Value) -> tuple[Value, Value]:
    """Returns 2ⁿ and p such that eʸ = 2ⁿ · (1 + p)."""
    biased = y.fma(1 / math.log(2), 127.5).to(I32)
    n = biased.to(F32) - 127.0
    rest = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, y))
    return (biased << 23).view(F32), rest * _polynomial(rest, series.EXPM1)


def _expm1(y: Value) -> Value:
    power, p = _exponential(y)
    return power.fma(p, power - 1.0)


def _log(y: Value) -> Value:
    """Returns ln y by writing y = 2ⁿ · m with m in [√½, √2), where ln m = 2 atanh((m − 1) / (m + 1))."""
    shifted = y.view(I32) + (_ONE_BITS - _SQRT_HALF_BITS)
    n = (shifted >> 23).to(F32) - 127.0
    m = ((shifted & 0x7FFFFF) + _SQRT_HALF_BITS).view(F32)
    s = (m - 1.0) / (m + 1.0)
    return n.fma(math.log(2), 2.0 * s * _polynomial(s * s, series.ATANH))


def _log1p(y: Value) -> Value:
    rounded = y + 1.0
    return _log(rounded) + (y - (rounded - 1.0)) / rounded


def _cbrt(y: Value) -> Value:
    power, p = _exponential(_log(y) * (1 / 3))
    return power.fma(p, power).where(y > 0.0, 0.0)


def _sin(y: Value) -> Value:
    return y * _polynomial(y * y, series.SIN)


def _angle(opposite: Value, adjacent: Value) -> Value:
    """atan(opposite / adjacent)."""
    flat = opposite < adjacent
    t = opposite.where(flat, adjacent) / adjacent.where(flat, opposite)
    angle = t * _polynomial(t * t, series.ATAN)
    return angle.where(flat, series.HALF_PI - angle)


def _asinh(y: Value) -> Value:
    return _log1p(y + y * y / (y.fma(y, 1.0).sqrt() + 1.0))


def _erfinv(y: Value) -> Value:
    return y * _polynomial(-series.ERFINV_CENTRE - _log((1.0 - y) * (1.0 + y)), series.ERFINV)


# Each inverse is listed under the name of f and holds for y ≥ 0, as in `quant.formats.curves`.
_INVERSES: dict[str, Callable[[Value], Value]] = {
    "identity": lambda y: y,
    "square": Value.sqrt,
    "cube": _cbrt,
    "sqrt": lambda y: y * y,
    "cbrt": lambda y: y * y * y,
    "exp": _log1p,
    "log": _expm1,
    "sin": lambda y: _angle(y, ((1.0 - y) * (1.0 + y)).sqrt()),
    "cos": lambda y: 2.0 * _angle(y.sqrt(), (2.0 - y).sqrt()),
    "tan": lambda y: _angle(y, y.like(1.0)),
    "sinh": _asinh,
    "cosh": lambda y: 2.0 * _asinh((0.5 * y).sqrt()),
    "tanh": lambda y: 0.5 * _log1p(2.0 * y / (1.0 - y)),
    "asin": _sin,
    "atan": lambda y: _sin(y) / _sin(series.HALF_PI - y + series.HALF_PI_REST),
    "asinh": lambda y: 0.5 * ((e := _expm1(y)) + e / (e + 1.0)),
    "acosh": lambda y: 0.5 * (e := _expm1(y)) * e / (e + 1.0),
    "atanh": lambda y: (e := _expm1(2.0 * y)) / (e + 2.0),
    "erf": _erfinv,
}


def inverse(function: str, y: Value) -> Value:
    """Returns f⁻¹(y) for a function of the pool or a composition, mirrored to be odd."""
    bits = y.view(I32)
    magnitude = (bits & 0x7FFFFFFF).view(F32)
    for name in parts(function):
        magnitude = _INVERSES[name](magnitude)
    return (magnitude.view(I32) | (bits & 0x80000000)).view(F32)
