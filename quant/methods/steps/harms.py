"""What each of a layer's formats is expected to add to the loss. Budgets and forecasts go by it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quant.algorithms.calibration.sources import Batch
from quant.algorithms.gptq import columns_at, damped_diagonal, rows_at
from quant.formats.base import Format
from quant.formats.levels import grouped
from quant.formats.vectors import VectorFormat
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.methods.stacking import importance_of, stacked
from quant.methods.work import Work
from quant.models.layers import Layer

_SAMPLE_ROWS = 64


def harms(method: CodebookMethod, work: Work) -> dict[Layer, dict[Format, float]]:
    """Estimates them with GPTQ rounding from a sample of rows. Trials on a node share the table.

    GPTQ need not be run, since it leaves about the errors of plain rounding, each at its column's cost. The costs
    and the Fisher information have a row for first tokens and one for later ones. Rows are drawn by their share of
    the harm, which in a head falls mostly on the few common tokens.
    """
    table: dict[Layer, dict[Format, float]] = {layer: {} for layer in work.layers}
    possible = {layer: method.possible_formats(layer) for layer in work.layers}
    for vectors in (False, True):  # only the smallest files have the second kind, and they share the first
        formats = {
            layer: [each for each in own if isinstance(each, VectorFormat) is vectors]
            for layer, own in possible.items()
        }
        if any(formats.values()):
            for layer, found in _table(
                method, work, formats, ["harms", method.harm_identity, vectors]
            ).items():
                table[layer].update(zip(formats[layer], found, strict=True))
    return table


def _table(
    method: CodebookMethod, work: Work, formats: dict[Layer, list[Format]], about: object
) -> dict[Layer, list[float]]:
    original, layers, calibration = work.original, work.layers, work.calibration
    fisher = calibration.sensitivities(original, layers, method.seed)

    def weigh(batch: Batch) -> list[Tensor]:
        jobs, diagonals = [], []
        for layer, found in batch:
            hessian = found.hessian if layer.looked_up else None  # the others need only its diagonal
            jobs.append(job := method.completed(Job(layer, original.weight(layer), 0, hessian, found.factor)))
            diagonals.append(damped_diagonal(found.upper if job.hessian is None else job.hessian))
        costs = [
            (job.factor or found.factor).expected_costs for job, (_, found) in zip(jobs, batch, strict=True)
        ]
        parts = diagonals, costs, [fisher[layer] for layer, _ in batch]
        table: dict[int, Tensor] = {}
        for places in method.alike(jobs, lambda job: formats[job.layer]):
            job = stacked([jobs[place] for place in places])
            own = (torch.stack([part[place] for place in places]).squeeze(0) for part in parts)
            table |= zip(places, torch.atleast_2d(_harms(method, job, formats[job.layer], *own)), strict=True)
        return [table[place] for place in range(len(jobs))]

    found = calibration.derived(about, original, layers, method.config.damping, weigh)
    return {layer: values.tolist() for layer, values in found.items()}


def _harms(
    method: CodebookMethod,
    job: Job,
    formats: Sequence[Format],
    diagonal: Tensor,
    costs: Tensor,
    fisher: Tensor,
) -> Tensor:
    """The harm in each format, of one layer or of each of several experts."""
    weight, experts, (count, columns) = job.weight, job.weight.shape[:-2], job.weight.shape[-2:]
    if not formats:
        return weight.new_empty(*experts, 0)
    each = (costs.mean(dim=-1)[..., None, :] @ fisher)[..., 0, :] * weight.square().sum(dim=-1)
    shares = each.clamp_(min=1e-30).cumsum(dim=-1)
    marks = (torch.arange(_SAMPLE_ROWS, device=weight.device) + 0.5) / _SAMPLE_ROWS * shares[..., -1:]
    rows = torch.searchsorted(shares, marks).clamp_(max=count - 1)
    sample, fisher, each = rows_at(weight, rows), columns_at(fisher, rows), each.gather(-1, rows)
    totals = []
    for format in formats:
        groups = grouped(sample.flatten(0, -2), format.group_size)
        importance = (
            importance_of(diagonal, format.group_size, _SAMPLE_ROWS) if method.fits_weighted else None
        )
        (parameters,) = method.fit(replace(job, bits=format.bits), groups, importance, [format])
        errors = (format.values(format.nearest(groups, parameters), parameters) - groups).flatten(1)
        squares = errors[:, :columns].square().unflatten(0, rows.shape)
        harm = (costs @ squares.mT * fisher).sum(dim=-2)
        totals.append((harm / each).mean(dim=-1) * shares[..., -1])
    return torch.stack(totals, dim=-1)
