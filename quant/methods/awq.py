"""`awq`: Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration"."""

from functools import partial

import torch
from torch import Tensor

from quant.algorithms.calibration.reach import named
from quant.algorithms.calibration.sources import Statistics
from quant.algorithms.folding import Site, bounded
from quant.algorithms.gptq import damped_diagonal
from quant.data.corpus import evenly_spaced
from quant.formats.levels import grouped
from quant.methods.steps.folding import fold, site_scales, sites_of
from quant.methods.woq import Woq
from quant.methods.work import Work

_POWERS = 10
_SAMPLE_ROWS = 128


class Awq(Woq):
    """Columns are scaled by a power of their input's size, and each range is then narrowed.

    The scales are folded into the norm or the layer before. With `column_scales` they are stored with each layer
    instead, which works for any architecture, but which no server loads.
    """

    fits_weighted = True

    @property
    def serves_scales(self) -> bool:
        return self.config.for_serving or not self.config.column_scales

    @property
    def fits_like(self) -> str:
        return "awq" if self.config.column_scales else "woq"

    def scale_candidates(self, weight: Tensor, cost: Tensor) -> list[Tensor]:
        return [cost.sqrt() ** (-step / _POWERS) for step in range(_POWERS)]

    def _fold_scales(self, work: Work) -> None:
        if self.config.column_scales or not work.calibration.batches:
            return
        sites = sites_of(work)
        folded = {layer for site in sites.values() for layer in site.layers}
        if left := [layer for layer in work.layers if layer not in folded]:
            self.notes.append(f"There is nothing to fold scales into before {named(left)}, so each has none.")
        about = [self.rounding_identity, self._searched_bits]
        fold(self, work, site_scales(self, work, sites, about, partial(self._search, work)))

    @property
    def _searched_bits(self) -> int:
        return self.config.bits or min(8, int(self.config.target_bits or 0))

    transform_steps = (_fold_scales,)

    def _search(self, work: Work, site: Site, found: Statistics) -> Tensor:
        """The candidate under which a sample of the site's rows loses least by plain rounding.

        GPTQ leaves about the errors of plain rounding, each at its column's `factor.cost`, so it need not be run.
        """
        count = sum(layer.rows for layer in site.layers)
        picked = [
            evenly_spaced(layer.rows, max(1, _SAMPLE_ROWS * layer.rows // count)) for layer in site.layers
        ]
        sample = torch.cat(
            [work.transformed(layer)[rows] for layer, rows in zip(site.layers, picked, strict=True)]
        )
        factor, gptq = found.factor, self.rounds_by_gptq
        cost = site.pooled(factor.cost if gptq else damped_diagonal(found.upper))
        candidates = torch.stack([bounded(1 / scale) for scale in self.scale_candidates(sample, cost)])
        scales = torch.stack([site.columns(scale) for scale in candidates])[:, None]
        (format,) = self.formats(site.layers[0], self._searched_bits)
        groups = grouped((sample * scales).flatten(0, 1), format.group_size)
        parameters = format.covering(groups.amin(dim=-1), groups.amax(dim=-1))
        restored = format.values(format.nearest(groups, parameters), parameters).flatten(1)[
            :, : sample.shape[1]
        ]
        change = restored.unflatten(0, (len(scales), -1)) / scales - sample
        if gptq:
            errors = change.square() @ factor.expected_costs.sum(dim=0)
        else:
            errors = factor.expected_errors(change.flatten(0, 1), found.hessian).sum(dim=0)
        return candidates[errors.view(len(scales), -1).sum(dim=1).argmin()[None]][0]
