"""The steps that move scales from the inputs of some layers into their columns."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from quant.algorithms.calibration.sources import Batch, Statistics
from quant.algorithms.folding import Folds, Site, bounded, evening_scale, find_sites
from quant.algorithms.peaks import input_peaks
from quant.algorithms.rotation import Rotation
from quant.crew import once
from quant.methods.contract import Method
from quant.methods.work import Work
from quant.models.layers import Layer


def sites_of(work: Work) -> dict[Layer, Site]:
    """The places where scales can be folded, each under its first layer."""
    calibration = work.calibration
    name = calibration.key and ["sites", calibration.key, [layer.name for layer in work.layers]]
    found = once(name, lambda: find_sites(work.original, work.layers, calibration.batches))
    return {site.layers[0]: site for site in found}


def site_scales(
    method: Method,
    work: Work,
    sites: Mapping[Layer, Site],
    about: object,
    scale_of: Callable[[Site, Statistics], Tensor],
) -> dict[Site, Tensor]:
    """Each site's scales, from the statistics of its input after the transforms so far. Trials on a node share them.

    `about` names the settings that they depend on.
    """

    def scales(batch: Batch) -> list[Tensor]:
        ((layer, found),) = batch
        for transform in work.transforms:
            found = Statistics(*transform.statistics(layer, found.hessian, found.factor), whole=True)
        return [scale_of(sites[layer], found)]

    if not sites:
        return {}
    damping, name = method.config.damping, None
    if method.sharing:
        places = [[repr(site), *map(work.changes, site.layers)] for site in sites.values()]
        name = [about, method.sharing.key, damping, places]
    found = work.calibration.derived(name, work.original, work.layers, damping, scales, list(sites))
    return {site: found[layer].to(method.device, copy=True) for layer, site in sites.items()}


def fold(method: Method, work: Work, scales: Mapping[Site, Tensor]) -> None:
    """Adds the scales to the work's transforms."""
    folds = Folds.of(work.original.adjusted(work.adjustments), scales, method.export_dtype)
    work.transforms.append(folds)
    work.adjustments |= folds.parameters


def smooth(method: Method, work: Work) -> None:
    """Xiao et al., "SmoothQuant": the columns whose inputs are largest hand some of their size to the weights.

    A channel's scale is (its largest input)^strength / (its largest weight)^(1 − strength).
    """
    if not (strength := method.config.smoothquant):
        return
    if not (sites := sites_of(work)):
        method.notes.append(
            "This model has nothing to fold SmoothQuant's scales into, so it was not smoothed."
        )
        return
    rotations, scales = [each.inputs for each in work.transforms if isinstance(each, Rotation)], {}
    peaks = input_peaks(work.original.copy(), list(sites), work.calibration.batches, rotations)
    for first, site in sites.items():
        weights = torch.stack([work.transformed(layer).abs().amax(dim=0) for layer in site.layers]).amax(
            dim=0
        )
        inputs, weights = (site.pooled(each) for each in (peaks[first], weights))
        inputs, weights = (each + 1e-5 * each.mean() + 1e-30 for each in (inputs, weights))
        scales[site] = bounded(inputs**strength / weights ** (1 - strength))
    fold(method, work, scales)


def even_inputs(method: Method, work: Work) -> None:
    """Under `fold_scales`, gives each site its `evening_scale`."""
    if not method.config.fold_scales:
        return
    if not (sites := sites_of(work)):
        method.notes.append("This model has nothing to fold scales into.")
        return
    method.notes.append(
        "Its weights hold folded scales, so a LoRA adapter of the original does not fit this file."
    )

    def scale_of(site: Site, found: Statistics) -> Tensor:
        return evening_scale(site, [*map(work.transformed, site.layers)], found.upper, found.factor)

    fold(method, work, site_scales(method, work, sites, "even", scale_of))
