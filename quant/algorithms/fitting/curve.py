"""Fits each row's curve (c, m, lo and hi) by a recipe, which is a start, a refinement and a training."""

import math

import torch
from torch import Tensor

from quant.algorithms.fitting.curve_problem import Fit, Problem
from quant.config.recipe import Recipe

SEARCH_POINTS, SEARCH_ROUNDS = 3, 2
NLR_STEPS = 4
TRAINING_STEPS, LEARNING_RATE = 24, 0.1


def fit(problem: Problem, recipe: Recipe, generator: torch.Generator) -> Fit:
    """Follows the recipe, and returns the best fit that it finds for each row at any step."""
    current = start(problem, recipe.start, generator)
    if recipe.refine:
        current = least_squares(problem, current)
    if recipe.decay:
        current = train(problem, current, recipe.decay)
    return current


def start(problem: Problem, kind: str, generator: torch.Generator) -> Fit:
    """Returns a first fit that spans each row. Its reach a is 1, drawn at random, or found by a search."""
    ones = torch.ones_like(problem.middle)
    if kind == "search":
        return _search(problem, ones)
    if kind == "ones" or problem.curve.scale_free:
        return problem.covering(ones)
    # The numbers are drawn on the CPU, so that a seed gives the same ones on every device.
    draw = torch.rand if kind == "rnd" else torch.randn
    return problem.covering(draw(len(ones), generator=generator).abs().to(ones.device))


def _search(problem: Problem, ones: Tensor) -> Fit:
    """Tries reaches that are evenly spaced in log a, and then ever closer ones on both sides of the best.

    The curve's knee goes on the row's mean, where its weights crowd, since an outlier would shift the midpoint.
    """
    curve, knee = problem.curve, problem.sums.mean
    if curve.scale_free:
        return problem.covering(ones, knee).where_better(problem.covering(ones))
    low, high = math.log(curve.min_reach), math.log(curve.max_reach)
    gap = (high - low) / SEARCH_POINTS
    at = ones * (low + gap / 2)
    best = problem.covering(at.exp(), knee)
    rounds = [[gap * point for point in range(1, SEARCH_POINTS)]]
    rounds += [[-gap / 3**depth, gap / 3**depth] for depth in range(1, SEARCH_ROUNDS + 1)]
    for moves in rounds:
        centre = at
        for move in moves:
            tried = problem.covering((centre + move).exp(), knee)
            at, best = torch.where(tried.error < best.error, centre + move, at), best.where_better(tried)
    return best


def _jacobian(problem: Problem, current: Fit) -> Tensor:
    """Returns the derivatives [rows, 4, levels] of the levels with respect to c, m, lo and hi."""
    _, m, lo, hi = current.numbers
    # The slope is infinite at some functions' knees and ends, so a secant into the range stands in for it.
    nudge = (hi - lo) * 2.0**-7
    inward = 1 - 2 * problem.steps  # never 0, since the count of levels is even
    slope = (problem.shape(lo + nudge, hi - nudge) - current.shape).div_(inward).mul_((m / nudge)[:, None])
    upper = slope * problem.steps
    return torch.stack([torch.ones_like(slope), current.shape, slope - upper, upper], dim=1)


def least_squares(problem: Problem, current: Fit) -> Fit:
    """Runs Levenberg-Marquardt on all four numbers, and reassigns the weights to levels after each step."""
    damping = torch.full_like(problem.middle, 1e-3)
    for _ in range(NLR_STEPS):
        jacobian = _jacobian(problem, current)
        normal = (jacobian * current.mass[:, None]) @ jacobian.mT
        normal.diagonal(dim1=1, dim2=2).mul_(1 + damping[:, None]).add_(1e-30)
        gradient = torch.linalg.vecdot(jacobian, current.pull[:, None])
        tried = problem.evaluate(current.numbers + _solve(normal.permute(1, 2, 0), gradient.T))
        damping = torch.where(tried.error < current.error, damping / 4, damping * 16)
        current = current.where_better(tried)
    return current


def _solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solves positive definite systems [n, n, rows] for [n, rows] by Gauss-Jordan elimination.

    This is far quicker than calling LAPACK for each row.
    """
    system = torch.cat([matrix, vector[:, None]], dim=1).contiguous()
    for pivot in range(len(system)):
        row = system[pivot] / system[pivot, pivot]
        system = system - system[:, pivot, None] * row
        system[pivot] = row
    return system[:, -1]


def learning_rate(decay: str, progress: float) -> float:
    """Returns the learning rate when a share `progress` of the training is done."""
    shares = {"constant": 1.0, "lin": 1 - progress, "cos": (1 + math.cos(math.pi * progress)) / 2}
    return LEARNING_RATE * shares[decay]


def train(problem: Problem, current: Fit, decay: str) -> Fit:
    """Minimizes the reconstruction error with Adam. A learning rate of 1 moves the levels by about one step."""
    _, m, lo, hi = current.numbers
    units = torch.stack([2 * problem.radius, 2 * m, hi - lo, hi - lo]) / 2**problem.bits
    numbers, best = current.numbers.clone(), current
    momentum, energy = torch.zeros_like(numbers), torch.zeros_like(numbers)
    for step in range(1, TRAINING_STEPS + 1):
        downhill = torch.linalg.vecdot(_jacobian(problem, current), current.pull[:, None]).T.nan_to_num(
            0, 0, 0
        )
        momentum.lerp_(downhill, 0.2)
        energy.lerp_(downhill.square(), 0.01)
        direction = (momentum / (1 - 0.8**step)) / ((energy / (1 - 0.99**step)).sqrt() + 1e-20)
        numbers += learning_rate(decay, (step - 1) / TRAINING_STEPS) * units * direction
        current = problem.evaluate(numbers)
        best = best.where_better(current)
    return best
