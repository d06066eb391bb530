"""The calibration windows that nothing is fitted to, so that a fit can be judged on them."""

import torch
from torch import Tensor

from quant.algorithms.calibration.stream import Batches
from quant.algorithms.gptq import FIRST_ROWS

_HELD_OUT = 8  # one window in so many
SKETCH_ROWS = 256


def divided(batches: Batches) -> tuple[Batches, Batches]:
    """The windows to fit to, and those that are held out. The last is held out, unless it is the only one."""
    sizes = [len(next(iter(batch.values()))) for batch in batches]
    if (left := sum(sizes)) < 2:
        return batches, []
    parts: tuple[list[dict[str, Tensor]], ...] = [], []
    for batch, size in zip(batches, sizes, strict=True):
        held = [(left - 1 - row) % _HELD_OUT == 0 for row in range(size)]
        for side, part in enumerate(parts):
            if rows := [row for row in range(size) if held[row] == side]:
                part.append({key: x[rows] for key, x in batch.items()})
        left -= size
    return parts[0], parts[1]


class Sketch:
    """A layer's inputs on the held-out windows, folded into a few rows S so that SᵀS estimates their Hessian.

    Each token is added to one row with a random sign, so up to a token for each row the estimate is exact. The
    windows' first tokens have `FIRST_ROWS` of their own.
    """

    def __init__(self, columns: int, device: torch.device) -> None:
        self.sums, self._counts = torch.zeros(SKETCH_ROWS, columns, device=device), [0, 0]
        self._signs = torch.Generator().manual_seed(0)

    def add(self, x: Tensor) -> None:
        """Takes [windows, positions, columns], or [tokens, columns] where the positions are lost."""
        if x.ndim == 3:
            self._fold(x[:, 0], self.sums[:FIRST_ROWS], 0)
            x = x[:, 1:]
        self._fold(x.flatten(0, -2), self.sums[FIRST_ROWS:], 1)

    def _fold(self, x: Tensor, rows: Tensor, part: int) -> None:
        signs = torch.randint(2, (len(x), 1), generator=self._signs, device="cpu") * 2.0 - 1
        start = self._counts[part] % len(rows)
        ends = (0, 0, start, -(start + len(x)) % len(rows))
        signed = torch.nn.functional.pad(x * signs.to(x.device, non_blocking=True), ends)
        rows += signed.unflatten(0, (-1, len(rows))).sum(dim=0)
        self._counts[part] += len(x)

    def rows(self) -> Tensor:
        return self.sums[: FIRST_ROWS + self._counts[1]] / sum(self._counts) ** 0.5
