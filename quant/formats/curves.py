"""Evaluates the functions of the pool, and their compositions, on tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quant.config.functions import parts

Map = Callable[[Tensor], Tensor]


class _Half(NamedTuple):
    """One function and its inverse, for x ≥ 0."""

    forward: Map
    inverse: Map
    limit: float
    """The largest x in use. It is inside the domain, and small enough that float16 can tell values of f apart."""


def _cbrt(x: Tensor) -> Tensor:
    return (x.log() / 3).exp()


def _cosh(x: Tensor) -> Tensor:
    return 2 * (x / 2).sinh().square()


def _acosh(x: Tensor) -> Tensor:
    return 2 * _asinh((x / 2).sqrt())


def _asinh(x: Tensor) -> Tensor:
    square = x.square()
    return (x + square / (1 + (1 + square).sqrt())).log1p()  # torch.asinh is not vectorized on the CPU


# cos, cosh and acosh are written with half angles, which keeps their precision near 0.
_HALVES = {
    "identity": _Half(torch.clone, torch.clone, 16.0),
    "square": _Half(torch.square, torch.sqrt, 16.0),
    "cube": _Half(lambda x: x**3, _cbrt, 16.0),
    "sqrt": _Half(torch.sqrt, torch.square, 16.0),
    "cbrt": _Half(_cbrt, lambda y: y**3, 16.0),
    "exp": _Half(torch.expm1, torch.log1p, 8.0),
    "log": _Half(torch.log1p, torch.expm1, 256.0),
    "sin": _Half(torch.sin, torch.asin, 1.55),
    "cos": _Half(lambda x: 2 * (x / 2).sin().square(), lambda y: 2 * (y / 2).sqrt().asin(), 3.0),
    "tan": _Half(torch.tan, torch.atan, 1.55),
    "sinh": _Half(torch.sinh, _asinh, 8.0),
    "cosh": _Half(_cosh, _acosh, 8.0),
    "tanh": _Half(torch.tanh, torch.atanh, 3.0),
    "asin": _Half(torch.asin, torch.sin, 0.999),
    "atan": _Half(torch.atan, torch.tan, 32.0),
    "asinh": _Half(_asinh, torch.sinh, 256.0),
    "acosh": _Half(_acosh, _cosh, 256.0),
    "atanh": _Half(torch.atanh, torch.tanh, 0.999),
    "erf": _Half(torch.erf, torch.erfinv, 2.2),
}
_POWERS = {"identity", "square", "cube", "sqrt", "cbrt"}


@dataclass(frozen=True)
class Curve:
    """An odd, increasing function f. `inverse` is finite for every |y| ≤ `top`."""

    name: str
    halves: tuple[_Half, ...]
    """The functions that f is composed of, outermost first."""
    min_reach: float
    max_reach: float
    """The bounds of the reach a, which is how far into the curve a normalized row extends."""
    top: float
    """The largest |lo| and |hi|, a float16 value."""
    scale_free: bool
    """Whether f is a pure power, in which case the reach changes nothing."""

    def forward(self, x: Tensor) -> Tensor:
        """f(x)."""
        magnitude = x.abs()
        for half in reversed(self.halves):
            magnitude = half.forward(magnitude)
        return magnitude.copysign(x)

    def inverse(self, y: Tensor) -> Tensor:
        """f⁻¹(y)."""
        magnitude = y.abs()
        for half in self.halves:
            magnitude = half.inverse(magnitude)
        return magnitude.copysign(y)


@functools.cache
def curve(function: str) -> Curve:
    """Returns the curve for a function of the pool or a composition."""
    names = parts(function)
    halves = tuple(_HALVES[name] for name in names)

    def scalar(apply: Map, value: float) -> float:
        return apply(torch.tensor(value, dtype=torch.float64, device="cpu")).item()

    def reach(value: float) -> float:
        """Returns the x at which f is `value`, or at which one of its parts meets its limit if that comes first."""
        for half in halves:
            value = scalar(half.inverse, min(value, scalar(half.forward, half.limit)))
        return value

    # lo and hi are float16, so f(a) must be neither too large nor too small for it.
    max_reach = top = reach(2.0**14)
    for half in reversed(halves):
        top = scalar(half.forward, top)
    top = scalar(lambda y: (y * (1 - 2.0**-11)).half(), top)
    min_reach = min(max(0.125, reach(2.0**-10)), max_reach / 2)
    return Curve(function, halves, min_reach, max_reach, top, set(names) <= _POWERS)
