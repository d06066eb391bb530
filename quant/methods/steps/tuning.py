"""Trains a quantized model's scales, with its codes fixed, so that its predictions match the original's."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.folding import norm_offset
from quant.errors import UnsupportedError
from quant.formats.base import CodedWeight, Parameters
from quant.methods.contract import Method
from quant.methods.steps.descent import Kind, descend
from quant.methods.steps.distillation import Recomputed, Teacher
from quant.methods.work import Work, weights_name
from quant.models.footprint import TUNED_NUMBER_BYTES
from quant.models.memory import held_bytes
from quant.models.original import Original
from quant.models.streaming import recomputed
from quant.progress import phase
from quant.stored import narrowed

LEARNING_RATE = 2e-3  # the most, as a share of each scale, at 4 bits. It halves with each further bit.
_NORM_RATE = 1e-2
_WITHOUT_GRADIENTS = 4  # so many windows then fit the room that one takes with them


class _Trainable(Recomputed):
    """A coded weight whose scales are multiplied by 1 + their changes, and rounded as they will be stored.

    A row's scales also have a change in common, which is learnt from far fewer tokens.
    """

    stored: CodedWeight

    def __init__(self, coded: CodedWeight, as_released: bool) -> None:
        super().__init__(coded)
        fixed = coded.format.fixed + (() if as_released else coded.format.coarse)
        self._shapes = {
            name: torch.Size((coded.rows, *part.shape[1:]))
            for name, part in coded.decoded(slice(0, 1))[1].items()
            if name not in fixed
        }
        self._as_released = as_released
        self.numbers = coded.rows + sum(shape.numel() for shape in self._shapes.values())

    def start(self, device: torch.device | str) -> None:
        """Makes the changes. They are not parameters of the module, so that they stay in place when it is streamed."""
        self.changes = {
            name: torch.zeros(shape, device=device, requires_grad=True)
            for name, shape in self._shapes.items()
        }
        self.common = torch.zeros(self.rows, device=device, requires_grad=not self._as_released)

    def _changed(self, rows: Tensor | slice) -> tuple[Tensor, Parameters]:
        codes, parameters = self.stored.decoded(rows)
        common = 1 + self.common.to(codes.device)[rows]
        for name, change in self.changes.items():
            own = change.to(codes.device)[rows]
            parameters[name] = parameters[name] * (common.view(-1, *[1] * (own.ndim - 1)) + own)
        rounded = self.stored.format.rounded({name: part.detach() for name, part in parameters.items()})
        # The gradient passes through the rounding as if it were not there.
        return codes, {name: rounded[name] + (part - part.detach()) for name, part in parameters.items()}

    def restore_rows(self, index: Tensor | slice) -> Tensor:
        return self.stored.matrix_of(*self._changed(index))

    def restore(self) -> Tensor:
        return self.restore_rows(slice(None))

    def result(self) -> CodedWeight:
        return self.stored.with_tensors(self.stored.format.encode(*self._changed(slice(None))))


class _Norm:
    """A norm whose output is multiplied by 1 + `change`."""

    def __init__(self, path: str, work: Work, offset: float) -> None:
        self.path, self._offset = path, offset
        names = [f"{path}.{name}" for name in ("weight", "bias")]
        self._old = {name: work.adjustments[name] for name in names if name in work.adjustments}
        self.change = torch.zeros_like(self._old[names[0]], requires_grad=True)

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return (output * (1 + self.change)).to(output.dtype)

    def result(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Its parameters, as an export of this type holds them."""
        return {
            name: narrowed((old + offset) * (1 + self.change) - offset, dtype).float()
            for (name, old), offset in zip(self._old.items(), (self._offset, 0.0), strict=False)
        }


def tune_scales(method: Method, work: Work) -> None:
    """Takes `tune` steps of Adam on the KL divergence, and keeps the result only if held-out windows gain by it.

    It also tunes the norms that hold folded scales, since an export is known to take those.
    """
    if method.config.tune:
        with phase("tune"), work.calibration.accurate_to("float32"):
            _tune(method, work)


def _tune(method: Method, work: Work) -> None:
    batch = method.config.tune_batch
    windows, as_released = method.config.tune * batch, not work.calibration.holds_out
    original = work.original = work.original.working_on(work.layers, work.calibration.tokens)
    teacher, generator = Teacher(work, "tune", as_released), torch.Generator().manual_seed(method.seed)
    count = len(teacher.training)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(-(-windows // count))])
    drawn = [teacher.training[place] for place in order[:windows].tolist()]
    trainable = {
        layer: _Trainable(stored, as_released)
        for layer, stored in work.weights.items()
        if isinstance(stored, CodedWeight) and layer not in work.unreached
    }
    if not trainable:
        raise UnsupportedError("no layer of this trial has scales to tune")
    if held_bytes(*work.weights.values()) > original.stored_bytes:
        _to_host(work)
    teacher.predict([*teacher.held_out, *drawn])
    norms = [] if as_released else _norms(work)
    weights = {layer: trainable.get(layer) or Recomputed(stored) for layer, stored in work.weights.items()}
    longest = max(piece.numel() for piece in teacher.pieces)
    backward = original.footprint.backward_bytes(original.dtype.itemsize, longest)
    original = original.reserving(original.plain_bytes + backward)  # the teacher is a plain copy
    student = original.adjusted(work.adjustments).copy(weights)
    together, keeps_activations = _start(list(trainable.values()), original, student, longest, batch)
    held_together = 1 if as_released or original.device.type == "cpu" else _WITHOUT_GRADIENTS * together
    about = [work.calibration.key, method.config.model_dump(), method.seed]
    name = work.calibration.key and weights_name(about, work.errors, work.adjustments)
    before = teacher.held_out_kl(student, held_together, name and [name, "before"])

    kinds = _kinds(list(trainable.values()), norms, as_released, batch**0.5)
    with torch.enable_grad(), recomputed(student, not keeps_activations), contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(student.get_submodule(norm.path).register_forward_hook(norm))
        batches = [
            teacher.passes(drawn[first : first + batch], together) for first in range(0, windows, batch)
        ]
        descend(kinds, batches, partial(teacher.divergence, student), name, as_released)

    adjustments = work.adjustments.copy()
    for norm in norms:
        adjustments |= norm.result(method.export_dtype)
    del student
    after = teacher.held_out_kl(
        original.adjusted(adjustments).copy(weights), held_together, name and [name, "after"]
    )
    verdict = "" if after < before else ", so its result was discarded"
    method.notes.append(
        f"Tuning took the KL on held-out calibration windows from {before:.4g} to {after:.4g}{verdict}."
    )
    _to_host(work)  # the untuned trial may keep these, and the device need not have room for both
    if after < before:
        work.adjustments = adjustments
        for layer, weight in trainable.items():
            weight.to(original.device)
            result = weight.result()
            weight.cpu()
            work.store(layer, result)


def _to_host(work: Work) -> None:
    for stored in work.weights.values():
        stored.cpu()


def _start(
    weights: Sequence[_Trainable], original: Original, student: nn.Module, tokens: int, batch: int
) -> tuple[int, bool]:
    """Puts Adam's state on the device if it fits. Returns the windows of a pass, and whether their activations fit.

    A pass takes at most half of a step's windows, so that two workers can share any step.
    """
    room, sizes, itemsize = original.free_bytes(student), original.footprint, original.dtype.itemsize
    state = TUNED_NUMBER_BYTES * sum(weight.numbers for weight in weights)
    for weight in weights:
        weight.start(original.device if state <= room else "cpu")

    def needed(windows: int) -> float:
        return (
            state + sizes.backward_bytes(itemsize, windows * tokens) - sizes.backward_bytes(itemsize, tokens)
        )

    counts = range(1, 1 if original.device.type == "cpu" else batch // 2 + 1)
    together = max((count for count in counts if needed(count) <= room), default=1)
    return together, needed(together) + together * sizes.saved_bytes(itemsize, tokens) <= room


def _norms(work: Work) -> list[_Norm]:
    found = []
    for name, weight in work.adjustments.items():
        path, _, slot = name.rpartition(".")
        if slot == "weight" and weight.ndim == 1:
            offset = norm_offset(work.original.model.get_submodule(path), len(weight))
            found += [] if offset is None else [_Norm(path, work, offset)]
    return found


def _kinds(
    weights: Sequence[_Trainable], norms: Sequence[_Norm], as_released: bool, pace: float
) -> list[Kind]:
    """A gradient from several windows is less noisy, and so allows `pace` times as long a step."""
    rates = [pace * LEARNING_RATE * 2.0 ** (4 - weight.bits - as_released) for weight in weights]
    scales = [
        {"params": list(w.changes.values()), "lr": rate} for w, rate in zip(weights, rates, strict=True)
    ]
    if as_released:
        return [Kind(scales, 1.0)]
    rows = [{"params": [w.common], "lr": rate} for w, rate in zip(weights, rates, strict=True)]
    return [
        Kind(scales, 0.75),
        Kind(rows, 0.75),
        Kind([{"params": [norm.change], "lr": pace * _NORM_RATE} for norm in norms], 0.5),
    ]
