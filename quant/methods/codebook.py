"""What `woq` and `comb` share: fit a grid, round onto it, pack the codes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quant.algorithms.gptq import HessianFactor, damped_diagonal, output_error
from quant.data.corpus import evenly_spaced
from quant.formats.grid import Grid, grouped
from quant.formats.levels import Levels
from quant.formats.packed import PackedWeight
from quant.methods.contract import Job, Method
from quant.packing import decode_scale, encode_scale, pack

SAMPLE_ROWS = 128
_SCALE_POWERS = (0.0, 0.125, 0.25, 0.375, 0.5)
_SCALE_RANGE = 64.0


def clipped(weight: Tensor, clip: float) -> Tensor:
    """Each row saturated at the interpolated (1 − clip) quantile of its magnitudes."""
    if not clip:
        return weight
    place = clip * (weight.shape[1] - 1)  # counted from the largest
    largest = weight.abs().topk(min(int(place) + 2, weight.shape[1]), dim=1).values
    limit = largest[:, int(place), None].lerp(largest[:, -1:], place - int(place))
    return weight.clamp(-limit, limit)


class Choice(NamedTuple):
    """What is decided for a layer as a whole."""

    function: str | None
    column_scale: Tensor | None


class CodebookMethod(Method):
    """A method whose stored form is a `PackedWeight`."""

    @abstractmethod
    def fit(
        self, job: Job, groups: Tensor, importance: Tensor | None, functions: Sequence[str | None]
    ) -> list[Grid]:
        """A grid for [rows, groups, size] under each of the functions."""

    def round(self, groups: Tensor, grid: Grid) -> Tensor:
        """The nearest codes."""
        return grid.nearest(groups)

    def functions(self) -> Sequence[str | None]:
        """The functions that a layer may choose from."""
        return [None]

    def scale_candidates(self, weight: Tensor, cost: Tensor) -> list[Tensor]:
        """Column scales to try. In the noise model, (column's size / √cost)^½ is the best."""
        size = weight.square().mean(dim=0)
        ratio = ((size + 1e-3 * size.mean() + 1e-30) / cost).sqrt()
        return [ratio**power for power in _SCALE_POWERS]

    def quantize(self, job: Job) -> PackedWeight:
        weight = clipped(job.weight, self.config.clip)
        factor = None
        if job.hessian is not None and self.config.rounding == "gptq":
            factor = job.factor or HessianFactor.of(job.hessian)
        choice = self._choose(job, weight, factor)
        (grid,), codes = self._code(job, weight, [choice], factor)
        scale = None if choice.column_scale is None else encode_scale(choice.column_scale)
        return PackedWeight(pack(codes, job.bits), grid, weight.shape[1], self.group_size, scale, self.kernel)

    def _choose(self, job: Job, weight: Tensor, factor: HessianFactor | None) -> Choice:
        """Picks the column scales and then the function, by output error on a sample of the rows."""
        functions = self.functions()
        choice = Choice(functions[0], None)
        if job.hessian is None or not (self.config.column_scales or len(functions) > 1):
            return choice
        hessian, sample = job.hessian, weight[evenly_spaced(len(weight), SAMPLE_ROWS)]

        def best(choices: list[Choice]) -> Choice:
            grids, codes = self._code(job, sample, choices, factor)
            errors = []
            for tried, grid, part in zip(choices, grids, codes.split(len(sample)), strict=True):
                restored = grid.values(grouped(part, self.group_size)).flatten(1)[:, : sample.shape[1]]
                scale = 1.0 if tried.column_scale is None else tried.column_scale
                errors.append(output_error(restored * scale - sample, hessian).sum())
            return choices[int(torch.stack(errors).argmin())]

        if self.config.column_scales:
            cost = factor.cost if factor else damped_diagonal(hessian)
            choice = best([Choice(functions[0], _storable(s)) for s in self.scale_candidates(weight, cost)])
        if len(functions) > 1:
            choice = best([Choice(function, choice.column_scale) for function in functions])
        return choice

    def _code(
        self, job: Job, weight: Tensor, choices: list[Choice], factor: HessianFactor | None
    ) -> tuple[list[Grid], Tensor]:
        """Each choice's grid, and their codes one under the other. They differ in scales or in function."""
        size, columns = self.group_size, weight.shape[1]
        scales = [choice.column_scale for choice in choices]
        shared = all(scale is scales[0] for scale in scales)
        grids, codes = [], []
        for together in [choices] if shared else [[choice] for choice in choices]:
            scale = together[0].column_scale
            groups = grouped(weight if scale is None else weight / scale, size)
            importance = None
            if self.config.weighted and job.hessian is not None:
                cost = damped_diagonal(job.hessian) * (1.0 if scale is None else scale.square())
                importance = grouped((cost / cost.mean())[None], size, fill=0.0)
            for grid in self.fit(job, groups, importance, [choice.function for choice in together]):
                grids.append(grid)
                if factor is None:
                    codes.append(self.round(groups, grid).flatten(1)[:, :columns])
        if factor is None:
            return grids, torch.cat(codes)
        # One pass over the columns serves all the choices.
        by_row = [
            scale.expand(len(weight) if len(scales) > 1 else 1, -1) for scale in scales if scale is not None
        ]
        levels = Levels.stacked([grid.for_rounding() for grid in grids])
        stacked = weight.repeat(len(choices), 1) if len(choices) > 1 else weight
        return grids, factor.round(stacked, levels, size or columns, torch.cat(by_row) if by_row else None)


def _storable(scale: Tensor) -> Tensor:
    scale = (scale / scale.log().mean().exp()).clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
    return decode_scale(encode_scale(scale))
