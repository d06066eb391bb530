"""Spends a budget of bytes on the layers where it removes the most harm."""

import heapq
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from quant.algorithms.gptq import damped_diagonal
from quant.formats.base import Format, Parameters
from quant.formats.levels import grouped

_SAMPLE_ROWS = 64
Key = TypeVar("Key", bound=Hashable)


class Option(NamedTuple):
    """One way to store a layer."""

    size: int
    harm: float


def expected_harms(
    formats: Sequence[Format],
    fit: Callable[[Format, Tensor, Tensor], Parameters],
    weight: Tensor,
    hessian: Tensor,
    costs: Tensor,
    fisher: Tensor,
) -> Tensor:
    """Estimates from a sample of rows what each format would add to the loss, with GPTQ rounding.

    `fit` is given a format, the groups and their columns' importance. GPTQ need not be run, since it leaves about
    the errors of plain rounding, each at its column's cost. `costs` and `fisher` have a row for first tokens and one
    for later ones. Rows are drawn by their share of the harm, which in a head falls mostly on the few common tokens.
    Only the Hessian's diagonal is read.
    """
    if not formats:
        return weight.new_empty(0)
    each = (costs.mean(dim=1) @ fisher * weight.square().sum(dim=1)).clamp_(min=1e-30)
    shares = each.cumsum(dim=0)
    marks = (torch.arange(_SAMPLE_ROWS, device=weight.device) + 0.5) / _SAMPLE_ROWS * shares[-1]
    rows = torch.searchsorted(shares, marks).clamp_(max=len(weight) - 1)
    diagonal, harms = damped_diagonal(hessian), []
    for format in formats:
        groups = grouped(weight[rows], format.group_size)
        parameters = fit(format, groups, grouped((diagonal / diagonal.mean())[None], format.group_size, 0.0))
        errors = (format.values(format.nearest(groups, parameters), parameters) - groups).flatten(1)
        harm = (costs @ errors[:, : weight.shape[1]].square().T * fisher[:, rows]).sum(dim=0)
        harms.append((harm / each[rows]).mean() * shares[-1])
    return torch.stack(harms)


def allocate(options: Mapping[Key, Sequence[Option]], budget: float) -> dict[Key, int]:
    """Returns the index of each layer's chosen option. Options must ascend in size, and the first ones must fit.

    Each step takes the upgrade that removes the most harm per byte, which may skip an option that removes less.
    """
    chosen = dict.fromkeys(options, 0)
    spare = budget - sum(each[0].size for each in options.values())
    steps: list[tuple[float, int, int, int, Key]] = []

    def offer(place: int, key: Key) -> None:
        now = options[key][chosen[key]]
        larger = [(index, each.size - now.size, each.harm) for index, each in enumerate(options[key])]
        affordable = [
            ((harm - now.harm) / price, place, index, price, key)
            for index, price, harm in larger
            if 0 < price <= spare
        ]
        if affordable:
            heapq.heappush(steps, min(affordable))

    for place, key in enumerate(options):
        offer(place, key)
    while steps:
        _, place, index, price, key = heapq.heappop(steps)
        if price <= spare:
            spare -= price
            chosen[key] = index
        offer(place, key)
    return chosen
