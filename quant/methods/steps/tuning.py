"""Trains a quantized model's scales, with its codes fixed, so that its predictions match the original's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quant.algorithms.calibration.held_out import divided
from quant.errors import UnsupportedError
from quant.formats.base import CodedWeight, Parameters
from quant.methods.contract import Method
from quant.methods.work import Work
from quant.models.head import SplitModel, float32_logits
from quant.models.layers import Layer
from quant.models.streaming import recomputed
from quant.progress import advance, phase
from quant.stored import StoredWeight

LEARNING_RATE = 1e-3  # the most, as a share of each scale, at 4 bits. It halves with each further bit.
_STEP_TOKENS = 512


class _Fixed(StoredWeight):
    """A stored weight that tuning leaves alone."""

    def __init__(self, stored: StoredWeight) -> None:
        super().__init__(stored.rows, stored.columns, stored.bits)
        self.stored = stored

    def restore(self) -> Tensor:
        return self.stored.restore()


class _Trainable(StoredWeight):
    """A coded weight whose scales are multiplied by 1 + `changes`, and rounded as they will be stored."""

    def __init__(self, coded: CodedWeight, changes_on: torch.device | str) -> None:
        super().__init__(coded.rows, coded.columns, coded.bits)
        self.coded = coded
        shapes = {name: part.shape[1:] for name, part in coded.decoded(slice(0, 1))[1].items()}
        # The changes are not parameters of the module, so that they stay in place when it is streamed.
        self.changes = {
            name: torch.zeros(coded.rows, *shape, device=changes_on, requires_grad=True)
            for name, shape in shapes.items()
            if name not in coded.format.fixed
        }

    def _changed(self, rows: Tensor | slice) -> tuple[Tensor, Parameters]:
        codes, parameters = self.coded.decoded(rows)
        for name, change in self.changes.items():
            parameters[name] = parameters[name] * (1 + change.to(codes.device)[rows])
        rounded = self.coded.format.rounded({name: part.detach() for name, part in parameters.items()})
        # The gradient passes through the rounding as if it were not there.
        return codes, {name: rounded[name] + (part - part.detach()) for name, part in parameters.items()}

    def restore_rows(self, index: Tensor | slice) -> Tensor:
        return self.coded.matrix_of(*self._changed(index))

    def restore(self) -> Tensor:
        return self.restore_rows(slice(None))

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Has the backward pass restore the matrix again, so that the model is never all held in full precision."""
        return checkpoint(super().forward, x, bias, use_reentrant=False, preserve_rng_state=False)

    def result(self) -> CodedWeight:
        return self.coded.with_tensors(self.coded.format.encode(*self._changed(slice(None))))


def tune_scales(method: Method, work: Work) -> None:
    """Takes `tune` steps of Adam on the KL divergence, and keeps the result only if held-out windows gain by it."""
    if method.config.tune:
        with phase("tune"), work.calibration.accurate_to("float32"):
            tuned = _trained(method, work)
        for layer, stored in tuned.items():
            work.store(layer, stored.to(work.original.device))


def _trained(method: Method, work: Work) -> dict[Layer, CodedWeight]:
    original, batches, steps = (
        work.original.adjusted(work.adjustments),
        work.calibration.batches,
        method.config.tune,
    )
    weights = {layer: _Fixed(w) if layer in work.unreached else w for layer, w in work.weights.items()}
    if any(batch.keys() != {"input_ids"} for batch in batches):
        raise UnsupportedError("tune needs a text model")
    training, held_out = (
        [piece[None] for batch in part for ids in batch["input_ids"] for piece in _pieces(ids)]
        for part in divided(batches)
    )
    if not held_out:
        raise UnsupportedError("tune needs at least two calibration windows, since it holds one out")
    generator = torch.Generator().manual_seed(method.seed)
    order = torch.cat(
        [torch.randperm(len(training), generator=generator) for _ in range(-(-steps // len(training)))]
    )
    drawn = order[:steps].tolist()
    teacher = SplitModel(original.copy())
    used = sorted(set(drawn))
    hidden = teacher.hidden([*held_out, *(training[n] for n in used)], lambda _: None)
    targets = dict(zip(used, hidden[len(held_out) :], strict=True))

    changes_on = original.device if original.resident else "cpu"
    trainable = {
        layer: _Trainable(w, changes_on) for layer, w in weights.items() if isinstance(w, CodedWeight)
    }
    if not trainable:
        raise UnsupportedError("no layer of this trial has scales to tune")
    student: Any = original.copy({**weights, **trainable})

    def divergence(ids: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            expected = teacher.logits(target).log_softmax(dim=-1)
        with float32_logits(student):
            found = student(input_ids=ids.to(original.device), use_cache=False).logits[0, :-1].float()
        return nn.functional.kl_div(found.log_softmax(dim=-1), expected.exp(), reduction="sum")

    def held_out_kl() -> float:
        total = sum(divergence(ids, target).item() for ids, target in zip(held_out, hidden, strict=False))
        return total / sum(ids.numel() - 1 for ids in held_out)

    before = held_out_kl()
    groups = [
        {"params": list(w.changes.values()), "lr": LEARNING_RATE * 2.0 ** (4 - w.bits)}
        for w in trainable.values()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12)
    rates, share = [group["lr"] for group in optimizer.param_groups], None
    with torch.enable_grad(), recomputed(student):
        for step, place in enumerate(drawn):
            advance(step, steps)
            loss = divergence(training[place], targets[place])
            if loss.requires_grad:  # it does not if only experts were selected and none of them ran
                loss.backward()
                share = share or _safe_share(optimizer, loss)
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * share * (1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
    after = held_out_kl()
    verdict = "" if after < before else ", so its result was discarded"
    method.notes.append(
        f"Tuning took the KL on held-out calibration windows from {before:.4g} to {after:.4g}{verdict}."
    )
    return {layer: weight.result() for layer, weight in trainable.items()} if after < before else {}


def _safe_share(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    """The share of the learning rates at which Adam's first step would, to first order, remove no more than the loss.

    A longer step overshoots, and the closer the model is to the original, the shorter that step is.
    """
    removed = sum(
        (
            group["lr"] * change.grad.abs().sum()
            for group in optimizer.param_groups
            for change in group["params"]
            if change.grad is not None
        ),
        torch.tensor(1e-30, device="cpu"),
    )
    return min(1.0, abs(loss.item()) / removed.item())


def _pieces(ids: Tensor) -> Sequence[Tensor]:
    return [piece for piece in ids.split(_STEP_TOKENS) if len(piece) > 1]
