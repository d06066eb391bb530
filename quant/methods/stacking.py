"""Lays the jobs of several experts over each other, so that they are fitted and rounded at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quant.algorithms.gptq import HessianFactor
from quant.formats.levels import grouped
from quant.methods.contract import Job


def stacked(jobs: Sequence[Job]) -> Job:
    """Several experts' jobs as one, under the first layer. Its tensors have a further axis in front."""
    if len(jobs) == 1:
        return jobs[0]
    hessians = [job.hessian for job in jobs if job.hessian is not None]
    factors = [job.factor for job in jobs if job.factor is not None]
    return replace(
        jobs[0],
        weight=torch.stack([job.weight for job in jobs]),
        hessian=torch.stack(hessians) if hessians else None,
        factor=HessianFactor.stacked(factors) if factors else None,
    )


def importance_of(cost: Tensor, group_size: int | None, rows: int) -> Tensor:
    """The columns' costs as `fit` takes them. Those of several experts are repeated for each one's `rows`."""
    groups = grouped(torch.atleast_2d(cost / cost.mean(dim=-1, keepdim=True)), group_size, fill=0.0)
    return groups if cost.ndim == 1 else groups.repeat_interleave(rows, dim=0)


def places_by(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of equal keys, in the order in which the keys first come."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return list(places.values())


def by_expert(part: Tensor, choices: int, rows: int) -> Tensor:
    """Reorders rows that go by choice and then by expert, so that each expert's choices lie together."""
    return part.unflatten(0, (choices, -1, rows)).transpose(0, 1).flatten(0, 2)
