"""Tuning's steps of Adam. In a crew they are data-parallel: each worker applies the gradients of all."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant.crew import last_mark, leave_mark, shared
from quant.progress import advance

MARKED_STEPS = 8  # the state is left after every so many steps, for a worker that joins


class Kind(NamedTuple):
    """Changes that share a limit on their learning rates."""

    groups: list[dict[str, Any]]
    """As an optimizer takes them."""
    most_removed: float
    """The share of the loss that Adam's first step may remove through them, to first order."""


def descend(
    kinds: Sequence[Kind],
    batches: Sequence[Sequence[list[int]]],
    loss_of: Callable[[list[int]], Tensor],
    name: str | None,
    as_released: bool,
) -> None:
    """Takes a step for each batch of passes over windows. With a `name` for all of that, a crew divides the passes."""
    groups = [group for kind in kinds for group in kind.groups]
    changes = [change for group in groups for change in group["params"]]
    optimizer = torch.optim.Adam(groups, betas=(0.9 if as_released else 0.8, 0.95), eps=1e-12)
    step, steps, rates = 0, len(batches), list[float]()

    def gradients(windows: list[int]) -> tuple[Tensor, Sequence[Tensor | None]] | None:
        if not (loss := loss_of(windows)).requires_grad:  # only experts were selected, and none of them ran
            return None
        return loss.detach(), torch.autograd.grad(loss, changes, allow_unused=True)

    def state() -> object:
        return step, rates, changes, optimizer.state_dict() if step < steps else None

    while step < steps:
        advance(step, steps)
        if name and (found := last_mark([name, later] for later in range(step + 1, steps + 1))):
            step, rates = _restore(changes, optimizer, *found)
            del found
            continue
        named = None if name is None else lambda windows, step=step: [name, step, windows]
        if losses := [_added(changes, *each) for each in shared(named, batches[step], gradients) if each]:
            # The first step rests on one gradient, and moves every change by its whole rate.
            warmth = 1.0 if rates or as_released else 0.5
            rates = rates or [rate for kind in kinds for rate in _safe_rates(kind, torch.stack(losses).sum())]
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * warmth * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if name and (step % MARKED_STEPS == 0 or step == steps):
            # The others may still be reading the last step's gradients.
            behind = range(max(0, step - MARKED_STEPS - 1), step - (step < steps))
            outdated = [[name, old, windows] for old in behind for windows in batches[old]]
            leave_mark([name, step], state, [*outdated, *([name, old] for old in behind)])


def _added(changes: Sequence[Tensor], loss: Tensor, gradients: Sequence[Tensor | None]) -> Tensor:
    for change, gradient in zip(changes, gradients, strict=True):
        if gradient is not None:
            change.grad = gradient.contiguous() if change.grad is None else change.grad + gradient
    return loss


@torch.no_grad()
def _restore(
    changes: Sequence[Tensor],
    optimizer: Any,
    step: int,
    rates: list[float],
    values: list[Tensor],
    moments: Any,
) -> tuple[int, list[float]]:
    for change, value in zip(changes, values, strict=True):
        change.copy_(value)
    if moments:
        optimizer.load_state_dict(moments)
    return step, rates


def _safe_rates(kind: Kind, loss: Tensor) -> list[float]:
    """A longer step overshoots. The closer the model is to the original, and the wider it is, the shorter these are."""
    removed = sum(
        (
            group["lr"] * change.grad.abs().sum()
            for group in kind.groups
            for change in group["params"]
            if change.grad is not None
        ),
        torch.tensor(1e-30, device="cpu"),
    )
    share = min(1.0, kind.most_removed * abs(loss.item()) / removed.item())
    return [group["lr"] * share for group in kind.groups]
