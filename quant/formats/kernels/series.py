"""Polynomials, highest power first, from which both compiled kernels build the inverse functions."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial

# π/2 is split into a float32 and a remainder, so that π/2 − y keeps its precision near the pole of tan.
HALF_PI = float(np.float32(math.pi / 2))
HALF_PI_REST = math.pi / 2 - HALF_PI
ERFINV_CENTRE = 3.0


def _interpolated(function: Callable[..., np.ndarray], low: float, high: float, n: int) -> tuple[float, ...]:
    powers = Chebyshev.interpolate(function, n, domain=[low, high]).convert(kind=Polynomial).coef
    return tuple(float(np.float32(power)) for power in reversed(powers))


def _erfinv_ratio(t: np.ndarray) -> np.ndarray:
    y = np.sqrt(-np.expm1(-(t + ERFINV_CENTRE)))
    return torch.from_numpy(y).erfinv().numpy() / y


EXPM1 = tuple(1 / math.factorial(n) for n in range(7, 0, -1))
"""(eʳ − 1) / r in powers of r, for |r| ≤ ln 2 / 2."""
ATANH = tuple(1 / n for n in range(9, 0, -2))
"""atanh(s) / s in powers of s², for |s| ≤ 0.172."""
SIN = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(13, 0, -2))
"""sin(y) / y in powers of y², for y ≤ π/2."""
ATAN = _interpolated(lambda square: np.arctan(np.sqrt(square)) / np.sqrt(square), 0, 1, 8)
"""atan(t) / t in powers of t², for t ≤ 1."""
ERFINV = _interpolated(_erfinv_ratio, -ERFINV_CENTRE, ERFINV_CENTRE, 11)
"""erfinv(y) / y in powers of −ln(1 − y²) − ERFINV_CENTRE, for y ≤ erf 2.2, where the curve ends."""
