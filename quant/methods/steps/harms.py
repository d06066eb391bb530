"""What each of a layer's formats is expected to add to the loss. Budgets and forecasts go by it."""

from dataclasses import replace

from torch import Tensor

from quant.algorithms.allocation import expected_harms
from quant.algorithms.calibration.shared import Statistics
from quant.formats.base import Format, Parameters
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.methods.work import Work
from quant.models.layers import Layer


def harms(method: CodebookMethod, work: Work) -> dict[Layer, dict[Format, float]]:
    """Those of each layer's possible formats. Trials on a node share the table."""
    original, layers, calibration = work.original, work.layers, work.calibration
    formats = {layer: method.possible_formats(layer) for layer in layers}
    fisher = calibration.sensitivities(original, layers, method.seed)

    def weigh(layer: Layer, found: Statistics) -> Tensor:
        def fit(format: Format, groups: Tensor, importance: Tensor) -> Parameters:
            weighed = importance if method.fits_weighted else None
            return method.fit(replace(job, bits=format.bits), groups, weighed, [format])[0]

        hessian = found.hessian if layer.looked_up else None  # the others need only its diagonal
        job = method.completed(Job(layer, original.weight(layer), 0, hessian, found.factor))
        upper = found.upper if job.hessian is None else job.hessian
        costs = (job.factor or found.factor).expected_costs
        return expected_harms(formats[layer], fit, job.weight, upper, costs, fisher[layer])

    table = calibration.derived(
        ["harms", method.harm_identity], original, layers, method.config.damping, weigh
    )
    return {layer: dict(zip(formats[layer], table[layer], strict=True)) for layer in layers}
