"""Quantizes layers as they run, each so that it gives the original's output from the quantized model's inputs."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quant.algorithms.calibration.experts import BlockExperts
from quant.algorithms.calibration.moments import Inputs, Moment
from quant.algorithms.calibration.reach import Reach
from quant.algorithms.calibration.statistics import unseen
from quant.algorithms.calibration.stream import Batches, Sharing, Stream
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.models.layers import Layer
from quant.models.streaming import Call, Lockstep

# The share of the drift's correction that is applied. It is a regression on few tokens, and overfits in full.
CORRECTION = 0.5
UNCHECKED_CORRECTION = 0.25  # for the rows that held no windows out


class Target(NamedTuple):
    """A matrix to quantize in a layer's place, and the statistics of its inputs."""

    layer: Layer
    matrix: Tensor
    hessian: Tensor
    factor: HessianFactor


Quantize = Callable[[Sequence[Target]], Sequence[Tensor]]
"""Gives the restored matrices of one layer, or of a batch of one tensor's experts."""


class _StopError(Exception):
    """Ends the rehearsal of a block that has given what was wanted of it."""


@dataclass
class _Seen:
    """What one block of the original took and gave on each batch. It is held in host memory."""

    stages: list[list[list[Layer]]] = field(default_factory=list)
    """Its groups of layers, stage by stage. A stage is one group, or the experts of one tensor."""
    inputs: dict[Layer, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """Two streams send different tokens to an expert, so its drift is not defined, and its inputs are not kept."""
    outputs: list[Tensor] = field(default_factory=list)


def quantize_in_sequence(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    quantize: Quantize,
    held_out: Batches = (),
    damping: float | None = None,
    batch_bytes: float | None = None,
    token_weights: Mapping[Layer, Sequence[Tensor]] | None = None,
) -> Reach:
    """Calls `quantize` as the layers run, as GPTAQ and Qronos do.

    A layer's input x̃ has passed through the layers quantized before it, and has drifted from the original x. Its
    target moves towards the matrix that maps x̃ closest to the original output: W + E[δ·x̃ᵀ]·H⁻¹, with δ = W·(x − x̃).
    For a block's last layer, δ is the drift of the block's whole output. `token_weights` weigh both means.
    The target of an unreached layer is its weight, and its Hessian is I.

    Without `batch_bytes` it makes old rows again. Each expert is then a layer like any other and borrows nothing,
    and every layer corrects only its own inputs.
    """
    original, quantized = (Stream(model, layers, [*batches, *held_out]) for _ in range(2))
    device, reach = original.device, Reach()
    done: set[Layer] = set()

    def known(group: list[Layer], hessian: Tensor | None) -> Tensor:
        if hessian is None:
            reach.unreached.update(group)
        return torch.eye(group[0].columns, device=device) if hessian is None else hessian

    def weight_of(layer: Layer) -> Tensor:
        return quantized.weights[layer].restore().float()

    def replace(*targets: Target) -> None:
        for target, matrix in zip(targets, quantize(targets), strict=True):
            quantized.replace(target.layer, matrix)
            done.add(target.layer)

    def replace_experts(passes: Lockstep, members: list[Layer], batch_bytes: float) -> None:
        experts = BlockExperts(quantized, members)
        for number, call in enumerate(passes.waiting):
            with experts.watching(partial(bool, number >= len(batches))):
                call.rehearse()
        for found in experts.batches(batches, batch_bytes, damping, reach):
            replace(*(Target(layer, weight_of(layer), hessian, factor) for layer, hessian, factor in found))

    def replace_group(group: list[Layer], drift: _Drift) -> None:
        hessian, sketch = drift.inputs.found(batches)
        factor = factor_for(found := known(group, hessian), sketch, damping)
        for layer in group:
            weight = weight_of(layer)
            # A change to a tied head would be one to the embeddings too.
            if hessian is not None and drift.moment.count and not layer.looked_up:
                weight = weight + drift.correction(weight, factor, checked=batch_bytes is not None)
            replace(Target(layer, weight, found, factor))

    with contextlib.closing(original.blocks()) as plain, contextlib.closing(quantized.blocks()) as changed:
        for (before, members), (after, _) in zip(plain, changed, strict=True):
            seen = _watch(original, before, members)
            for stage in seen.stages:
                if batch_bytes is not None and stage[0][0].kind == "experts":
                    replace_experts(after, [layer for (layer,) in stage], batch_bytes)
                    continue
                last = batch_bytes is not None and stage is seen.stages[-1]
                drifts = _drifts(quantized, after, stage, seen, len(batches), last, token_weights or {})
                for group in stage:
                    replace_group(group, drifts.pop(group[0]))
            after.advance()
            for layer in members:
                quantized.weights[layer].matrix = layer.matrix(model)  # frees the restored copy
    for (layer,), hessian, _ in unseen(layers, done, device):
        hessian = known([layer], hessian)
        quantize([Target(layer, layer.matrix(model).to(device).float(), hessian, HessianFactor.of(hessian))])
    return reach


def _watch(stream: Stream, passes: Lockstep, members: list[Layer]) -> _Seen:
    """Takes the original's batches through a block."""
    sharing, seen, block = Sharing(), _Seen(), passes.waiting[0].module

    def see(layer: Layer, x: Tensor) -> None:
        if sharing.leads(layer, x) and layer.kind != "experts" and not layer.looked_up:
            seen.inputs[layer].append(x.to("cpu", copy=True))

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        seen.outputs.append(tree_leaves(output)[0].to("cpu", copy=True))

    with stream.watching(members, see) as hooks:
        if len(members) > 1:  # a layer by itself, such as the head, has nothing else to make up for
            hooks.enter_context(block.register_forward_hook(keep))
        passes.advance()
    stages = {
        first.path: [[one] for one in members if one.path == first.path]
        if first.kind == "experts"
        else [group]
        for first, group in sharing.groups.items()
    }
    seen.stages = list(stages.values())
    return seen


class _Drift:
    """The statistics of one input in the quantized model, and E[drift·x̃ᵀ] of that input or of the layer's output."""

    def __init__(self, layer: Layer, device: torch.device, of_output: bool) -> None:
        self.inputs, self.of_output = Inputs(layer, device), of_output
        self.moment = Moment(layer, device, layer.rows if of_output else None)
        self._solved: Tensor | None = None

    def correction(self, weight: Tensor, factor: HessianFactor, checked: bool) -> Tensor:
        """What is added to one of the layers that have this input."""
        if self._solved is None:
            self._solved = (CORRECTION if checked else UNCHECKED_CORRECTION) * factor.solve(
                self.moment.mean()
            )
        return self._solved if self.of_output else weight @ self._solved


def _drifts(
    stream: Stream,
    passes: Lockstep,
    stage: list[list[Layer]],
    seen: _Seen,
    fitted: int,
    last: bool,
    token_weights: Mapping[Layer, Sequence[Tensor]],
) -> dict[Layer, _Drift]:
    """Rehearses a block behind the layers that are quantized so far. The first `fitted` batches are not held out."""
    first, calls = stage[0][0], passes.waiting
    originals = seen.inputs.pop(first, [])
    one_each = len(originals) == len(calls)  # else it is an expert, or is called more than once
    whole = last and one_each and len(stage[0]) == 1 and len(seen.outputs) == len(calls)
    share = _share_in_output(stream, calls[0], first) if whole else None
    drifts = {layer: _Drift(layer, stream.device, share is not None) for layer, *_ in stage}
    weighted: list[Tensor] = []

    def see(number: int, layer: Layer, x: Tensor) -> None:
        drift, root = drifts[layer], _root(token_weights.get(layer), number, x)
        drift.inputs.see(scaled := x if root is None else x * root, number >= fitted)
        if one_each and number < fitted:
            weighted.append(scaled if root is None else scaled * root)
            if share is not None:
                return
            if originals[number].shape == x.shape:
                drift.moment.add(originals[number].to(x.device).float() - x.float(), weighted[0])
        if one_each or layer.looked_up:
            raise _StopError

    for number, call in enumerate(calls):
        with stream.watching(drifts, partial(see, number)), contextlib.suppress(_StopError):
            output = call.rehearse()
            if share is not None:
                change = seen.outputs[number].to(stream.device).float() - tree_leaves(output)[0].float()
                drifts[first].moment.add(change / share, weighted[0])
        weighted.clear()
    return drifts


def _root(weights: Sequence[Tensor] | None, number: int, x: Tensor) -> Tensor | None:
    """The roots of a batch's token weights, shaped to multiply the inputs, unless those are not one for each token."""
    if weights is None or weights[number].numel() != x.shape[:-1].numel():
        return None
    return weights[number].sqrt().to(x, non_blocking=True).view(*x.shape[:-1], 1)


def _share_in_output(stream: Stream, call: Call, layer: Layer) -> float | None:
    """The factor with which a layer's output is added to its block's. None if a norm or a gate lies between."""
    plain = tree_leaves(call.rehearse())[0].float()
    shifts: list[Tensor] = []

    def shift(module: nn.Module, args: Any, y: Tensor) -> Tensor:
        signs = torch.randint(2, y.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
        shifts.append(signs.to(y.device) * (4 * plain.square().mean().sqrt()))
        return y + shifts[0].to(y.dtype)

    with stream.weights[layer].register_forward_hook(shift):
        change = (tree_leaves(call.rehearse())[0].float() - plain).flatten()
    if change.numel() != shifts[0].numel():
        return None
    share = change @ shifts[0].flatten() / shifts[0].square().sum()
    left = (change - share * shifts[0].flatten()).norm() / change.norm()
    found, unexplained = torch.stack([share, left]).tolist()
    return found if unexplained < 0.05 else None
