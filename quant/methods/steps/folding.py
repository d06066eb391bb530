"""Xiao et al., "SmoothQuant": the columns whose inputs are largest hand some of their size to the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant.algorithms.calibration.stream import Batches
from quant.algorithms.folding import Site, bounded
from quant.algorithms.peaks import input_peaks
from quant.models.original import Original


def smoothing_scales(
    original: Original, sites: Sequence[Site], batches: Batches, strength: float
) -> dict[Site, Tensor]:
    """For each channel, (its largest input)^strength / (its largest weight)^(1 − strength)."""
    peaks = input_peaks(original.copy(), [site.layers[0] for site in sites], batches) if sites else {}
    scales = {}
    for site in sites:
        weights = torch.stack([original.weight(layer).abs().amax(dim=0) for layer in site.layers]).amax(dim=0)
        inputs, weights = (site.pooled(each) for each in (peaks[site.layers[0]], weights))
        inputs, weights = (each + 1e-5 * each.mean() + 1e-30 for each in (inputs, weights))
        scales[site] = bounded(inputs**strength / weights ** (1 - strength))
    return scales
