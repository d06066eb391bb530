"""`woq`: weight-only quantization onto evenly spaced levels."""

from collections.abc import Sequence

from torch import Tensor

from quant.algorithms.fitting import ranges as uniform
from quant.formats.grid import Grid
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job


class Woq(CodebookMethod):
    """The levels cover each row or group. With `weighted`, the range is narrowed where that pays."""

    def fit(
        self, job: Job, groups: Tensor, importance: Tensor | None, functions: Sequence[str | None]
    ) -> list[Grid]:
        if importance is not None:
            return [uniform.fitted(groups, importance, job.bits, self.config.symmetric)]
        return [uniform.covering(groups.amin(dim=-1), groups.amax(dim=-1), job.bits, self.config.symmetric)]

    def round(self, groups: Tensor, grid: Grid) -> Tensor:
        if self.config.symmetric and not self.config.weighted:
            return uniform.round_symmetric(groups, grid.bits)
        return grid.nearest(groups)
