"""What each of a layer's formats is expected to add to the loss. Budgets and forecasts go by it."""

from dataclasses import replace

import torch
from torch import Tensor

from quant.algorithms.calibration.shared import Statistics
from quant.algorithms.gptq import damped_diagonal
from quant.formats.base import Format
from quant.formats.levels import grouped
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.methods.work import Work
from quant.models.layers import Layer

_SAMPLE_ROWS = 64


def harms(method: CodebookMethod, work: Work) -> dict[Layer, dict[Format, float]]:
    """Estimates them with GPTQ rounding from a sample of rows. Trials on a node share the table.

    GPTQ need not be run, since it leaves about the errors of plain rounding, each at its column's cost. The costs
    and the Fisher information have a row for first tokens and one for later ones. Rows are drawn by their share of
    the harm, which in a head falls mostly on the few common tokens.
    """
    original, layers, calibration = work.original, work.layers, work.calibration
    formats = {layer: method.possible_formats(layer) for layer in layers}
    fisher = calibration.sensitivities(original, layers, method.seed)

    def weigh(layer: Layer, found: Statistics) -> Tensor:
        weight = original.weight(layer)
        if not formats[layer]:
            return weight.new_empty(0)
        hessian = found.hessian if layer.looked_up else None  # the others need only its diagonal
        job = method.completed(Job(layer, weight, 0, hessian, found.factor))
        costs = (job.factor or found.factor).expected_costs
        each = (costs.mean(dim=1) @ fisher[layer] * weight.square().sum(dim=1)).clamp_(min=1e-30)
        shares = each.cumsum(dim=0)
        marks = (torch.arange(_SAMPLE_ROWS, device=weight.device) + 0.5) / _SAMPLE_ROWS * shares[-1]
        rows = torch.searchsorted(shares, marks).clamp_(max=len(weight) - 1)
        diagonal, totals = damped_diagonal(found.upper if job.hessian is None else job.hessian), []
        for format in formats[layer]:
            groups = grouped(weight[rows], format.group_size)
            importance = grouped((diagonal / diagonal.mean())[None], format.group_size, 0.0)
            weighed = importance if method.fits_weighted else None
            (parameters,) = method.fit(replace(job, bits=format.bits), groups, weighed, [format])
            errors = (format.values(format.nearest(groups, parameters), parameters) - groups).flatten(1)
            harm = (costs @ errors[:, : layer.columns].square().T * fisher[layer][:, rows]).sum(dim=0)
            totals.append((harm / each[rows]).mean() * shares[-1])
        return torch.stack(totals)

    about = ["harms", method.harm_identity]
    table = calibration.derived(about, original, layers, method.config.damping, weigh)
    return {layer: dict(zip(formats[layer], table[layer], strict=True)) for layer in layers}
