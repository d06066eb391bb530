"""`awq`: Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration"."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant.algorithms.calibration.reach import named
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.folding import Site, bounded, find_sites
from quant.algorithms.gptq import HessianFactor, damped_diagonal
from quant.data.corpus import evenly_spaced
from quant.formats.levels import grouped
from quant.methods.woq import Woq
from quant.models.layers import Layer
from quant.models.original import Original

_POWERS = 10
_SAMPLE_ROWS = 128


class Awq(Woq):
    """Columns are scaled by a power of their input's size, and each range is then narrowed.

    The scales are folded into the norm or the layer before. With `column_scales` they are stored with each layer
    instead, which works for any architecture, but which no server loads.
    """

    def prepare(self, layers: Sequence[Layer]) -> None:
        served = self.config.served_scales or not self.config.column_scales
        self.config = self.config.model_copy(update={"weighted": True, "served_scales": served})

    @property
    def fits_like(self) -> str:
        return "awq" if self.config.column_scales else "woq"

    def scale_candidates(self, weight: Tensor, cost: Tensor) -> list[Tensor]:
        return [cost.sqrt() ** (-step / _POWERS) for step in range(_POWERS)]

    def folded_scales(
        self, original: Original, layers: Sequence[Layer], calibration: Calibration
    ) -> dict[Site, Tensor]:
        if self.config.column_scales:
            return {}
        sites = {site.layers[0]: site for site in find_sites(original, layers, calibration.batches)}
        folded = {layer for site in sites.values() for layer in site.layers}
        if left := [layer for layer in layers if layer not in folded]:
            self.notes.append(f"There is nothing to fold scales into before {named(left)}, so each has none.")
        return {
            sites[layer]: self._search(original, sites[layer], hessian, factor)
            for group, hessian, factor in (
                calibration.hessians(original, layers, self.config.damping) if sites else ()
            )
            for layer in group
            if layer in sites
        }

    def _search(self, original: Original, site: Site, hessian: Tensor, factor: HessianFactor) -> Tensor:
        """The candidate under which a sample of the site's rows loses least by plain rounding.

        GPTQ leaves about the errors of plain rounding, each at its column's `factor.cost`, so it need not be run.
        """
        count = sum(layer.rows for layer in site.layers)
        picked = [
            evenly_spaced(layer.rows, max(1, _SAMPLE_ROWS * layer.rows // count)) for layer in site.layers
        ]
        sample = torch.cat(
            [original.weight(layer)[rows] for layer, rows in zip(site.layers, picked, strict=True)]
        )
        gptq = self.config.rounding == "gptq"
        cost = site.pooled(factor.cost if gptq else damped_diagonal(hessian))
        candidates = torch.stack([bounded(1 / scale) for scale in self.scale_candidates(sample, cost)])
        scales = torch.stack([site.columns(scale) for scale in candidates])[:, None]
        (format,) = self.formats(
            site.layers[0], self.config.bits or min(8, int(self.config.target_bits or 0))
        )
        groups = grouped((sample * scales).flatten(0, 1), format.group_size)
        parameters = format.covering(groups.amin(dim=-1), groups.amax(dim=-1))
        restored = format.values(format.nearest(groups, parameters), parameters).flatten(1)[
            :, : sample.shape[1]
        ]
        change = restored.unflatten(0, (len(scales), -1)) / scales - sample
        if gptq:
            errors = change.square() @ factor.expected_costs.sum(dim=0)
        else:
            errors = factor.expected_errors(change.flatten(0, 1), hessian).sum(dim=0).view(len(scales), -1)
        return candidates[errors.sum(dim=1).argmin()[None]][0]
