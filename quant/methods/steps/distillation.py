"""What the steps share that follow the gradient of a quantized model's KL divergence from the original."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quant.algorithms.calibration.held_out import divided
from quant.algorithms.calibration.sensitivity import MAX_TOKENS
from quant.crew import in_crew, shared
from quant.errors import UnsupportedError
from quant.methods.work import Work
from quant.models.head import SplitModel, float32_logits, product_by_parts
from quant.models.streaming import replaced_forward
from quant.stored import StoredWeight, narrowed

_PORTIONS = 8


class Recomputed(StoredWeight):
    """Has the backward pass restore the matrix again, so that the model is never all held in full precision."""

    def __init__(self, stored: StoredWeight) -> None:
        super().__init__(stored.rows, stored.columns, stored.bits)
        self.stored = stored

    def restore(self) -> Tensor:
        return self.stored.restore()

    def restore_rows(self, index: Tensor) -> Tensor:
        return self.stored.restore_rows(index)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return checkpoint(super().forward, x, bias, use_reentrant=False, preserve_rng_state=False)


class Teacher:
    """The original's predictions on pieces of the calibration windows. The held-out pieces come first."""

    def __init__(self, work: Work, setting: str, as_released: bool = False) -> None:
        """`setting` is named by errors. A row that was measured `as_released` weighed every prediction."""
        work.calibration.check_text(setting)
        training, held_out = (
            [
                piece[None]
                for batch in part
                for ids in batch["input_ids"]
                for piece in ids.split(MAX_TOKENS)
                if len(piece) > 1
            ]
            for part in divided(work.calibration.batches)
        )
        if not held_out:
            raise UnsupportedError(
                f"{setting} needs at least two calibration windows, since it holds one out"
            )
        self.pieces = [*held_out, *training]
        self.held_out, self.training = range(len(held_out)), range(len(held_out), len(self.pieces))
        self._model, self._key = SplitModel(work.original.copy()), work.calibration.key
        self._unscored = 0 if as_released else work.calibration.unscored
        self._hidden: dict[int, Tensor] = {}

    def predict(self, places: Iterable[int]) -> None:
        """Runs the original on these pieces, and keeps what its head is given in host memory."""
        wanted = sorted(set(places))
        count = min(len(wanted), _PORTIONS if in_crew() else 1)  # a streamed model is uploaded for each

        def run(portion: list[int]) -> list[Tensor]:
            found = self._model.hidden([self.pieces[place] for place in portion], lambda _: None)
            return [*map(Tensor.cpu, found)]

        portions = [wanted[first::count] for first in range(count)]
        named = (lambda portion: ["teacher", self._key, portion]) if self._key else None
        for portion, found in zip(portions, shared(named, portions, run), strict=True):
            self._hidden |= zip(portion, found, strict=True)

    def passes(self, places: Iterable[int], most: int) -> list[list[int]]:
        """Groups pieces of one length. On a GPU, restoring the weights is most of a pass, however many it takes."""
        found: list[list[int]] = []
        for place in places:
            if (
                not found
                or len(found[-1]) == most
                or self.pieces[found[-1][0]].shape != self.pieces[place].shape
            ):
                found.append([])
            found[-1].append(place)
        return found

    def held_out_kl(self, student: Any, together: int = 1, name: object = None) -> float:
        """The student's mean KL on the held-out pieces, whose passes a crew divides if it has a `name`."""
        named = None if name is None else lambda places: ["held out", name, places]
        found = shared(named, self.passes(self.held_out, together), partial(self.divergence, student))
        total = torch.stack([*found]).sum().item()
        return total / max(1, sum(self.pieces[place].numel() - 1 - self._unscored for place in self.held_out))

    def divergence(self, student: Any, places: Sequence[int]) -> Tensor:
        """The student's KL, summed over pieces of one length."""
        device, found = self._model.device, []
        with _float32_logits(student, device):
            ids = torch.cat([self.pieces[place] for place in places]).to(device)
            logits = student(input_ids=ids, use_cache=False).logits
        for place, own in zip(places, logits.unbind(), strict=True):
            with torch.no_grad():
                expected = self._model.logits(self._hidden[place].to(device)).log_softmax(dim=-1)
                expected = expected[self._unscored :].exp_()
            own = own[self._unscored : -1].float().log_softmax(dim=-1)
            found.append(nn.functional.kl_div(own, expected, reduction="sum"))
        return torch.stack(found).sum()


def _float32_logits(student: Any, device: torch.device) -> AbstractContextManager[None]:
    """On a GPU a quantized head is restored in parts. With its gradient, the whole takes 16 GB at Llama-3-8B."""
    head = student.get_output_embeddings()
    if device.type == "cpu" or not isinstance(getattr(head, "stored", None), Recomputed) or head.transposed:
        return float32_logits(student)
    places = torch.arange(head.out_features, device=device)

    def rows_of(part: slice) -> Tensor:
        return narrowed(head.stored.restore_rows(places[part]), head.like.dtype)

    return replaced_forward(head, lambda hidden: product_by_parts(hidden, rows_of, len(places), head.bias))
