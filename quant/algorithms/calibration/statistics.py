"""The Hessian of each layer, E[x·xᵀ] over its inputs, gathered block by block."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.experts import BlockExperts
from quant.algorithms.calibration.moments import Inputs, Moment
from quant.algorithms.calibration.reach import Reach
from quant.algorithms.calibration.stream import Batches, Stream
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.models.layers import Layer
from quant.models.streaming import Lockstep

# The share of the drift's correction that is applied. It is a regression on few tokens, and overfits in full.
CORRECTION = 0.25

Hessians = Iterator[tuple[list[Layer], Tensor | None, Tensor | None]]
"""Layers with the same input, its Hessian, and its `Sketch` on the held-out windows.

Each is None where its data never or hardly reaches the layers.
"""


class _StopError(Exception):
    """Ends the rehearsal of a block that has given what was wanted of it."""


class _Sharing:
    """Learns, as layers are called, which of them are given the very same tensor, unchanged."""

    def __init__(self) -> None:
        self.groups: dict[Layer, list[Layer]] = {}
        """Under the first layer of each, in the order in which they run."""
        self._known: set[Layer] = set()
        self._latest: tuple[Layer, Tensor, int] | None = None

    def leads(self, layer: Layer, x: Tensor) -> bool:
        """Notes a call, and tells whether the layer is the first of its group."""
        if layer not in self._known:
            self._known.add(layer)
            latest, version = self._latest, 0 if x.is_inference() else x._version
            if latest is None or x is not latest[1] or version != latest[2] or layer.kind == "experts":
                self._latest = latest = layer, x, version
            self.groups.setdefault(latest[0], []).append(layer)
        return layer in self.groups


def _unseen(layers: Sequence[Layer], seen: set[Layer], device: torch.device) -> Hessians:
    """Layers that were never called, and embeddings, all of whose columns count alike."""
    for layer in layers:
        if layer not in seen:
            yield (
                [layer],
                torch.eye(layer.columns, device=device) if layer.kind == "embedding" else None,
                None,
            )


def hessians(model: nn.Module, layers: Sequence[Layer], batches: Batches, held_out: Batches = ()) -> Hessians:
    """Those of the unquantized model. Only one block's are held at a time."""
    stream = Stream(model, layers, [*batches, *held_out])
    seen: set[Layer] = set()
    with contextlib.closing(stream.blocks()) as blocks:  # type: ignore[type-var]
        for passes, members in blocks:
            groups, inputs = _gather(stream, passes, members, len(batches))
            for first, group in groups.items():
                seen.update(group)
                yield group, *inputs.pop(first).found(batches)
    yield from _unseen(layers, seen, stream.device)


def _gather(
    stream: Stream, passes: Lockstep, members: list[Layer], fitted: int
) -> tuple[dict[Layer, list[Layer]], dict[Layer, Inputs]]:
    sharing = _Sharing()
    inputs: dict[Layer, Inputs] = {}

    def see(layer: Layer, x: Tensor) -> None:
        if sharing.leads(layer, x):
            if layer not in inputs:
                inputs[layer] = Inputs(layer, stream.device)
            inputs[layer].see(x, passes.running >= fitted)

    with stream.watching(members, see):
        passes.advance()
    return sharing.groups, inputs


class Target(NamedTuple):
    """A matrix to quantize in a layer's place, and the statistics of its inputs."""

    layer: Layer
    matrix: Tensor
    hessian: Tensor
    factor: HessianFactor


Quantize = Callable[[Sequence[Target]], Sequence[Tensor]]
"""Gives the restored matrices of one layer, or of a batch of one tensor's experts."""


def quantize_in_sequence(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    quantize: Quantize,
    held_out: Batches = (),
    damping: float | None = None,
    batch_bytes: float | None = None,
) -> Reach:
    """Calls `quantize` as the layers run.

    A layer's input x̃ has passed through the layers quantized before it, and has drifted from the original x.
    Its target moves towards the matrix that maps x̃ closest to the original output: W + W·E[(x − x̃)·x̃ᵀ]·H⁻¹.
    The target of an unreached layer is its weight, and its Hessian is I.

    Without `batch_bytes`, each expert is a layer like any other, and borrows nothing.
    """
    original, quantized = (Stream(model, layers, [*batches, *held_out]) for _ in range(2))
    device, reach = original.device, Reach()
    seen: set[Layer] = set()

    def known(group: list[Layer], hessian: Tensor | None) -> Tensor:
        if hessian is None:
            reach.unreached.update(group)
        return torch.eye(group[0].columns, device=device) if hessian is None else hessian

    def weight_of(layer: Layer) -> Tensor:
        return quantized.weights[layer].restore().float()

    def replace(*targets: Target) -> None:
        for target, matrix in zip(targets, quantize(targets), strict=True):
            quantized.replace(target.layer, matrix)
            seen.add(target.layer)

    def replace_experts(passes: Lockstep, members: list[Layer], batch_bytes: float) -> None:
        experts = BlockExperts(quantized, members)
        for number, call in enumerate(passes.waiting):
            with experts.watching(partial(bool, number >= len(batches))):
                call.rehearse()
        for found in experts.batches(batches, batch_bytes, damping, reach):
            replace(*(Target(layer, weight_of(layer), hessian, factor) for layer, hessian, factor in found))

    with contextlib.closing(original.blocks()) as plain, contextlib.closing(quantized.blocks()) as changed:  # type: ignore[type-var]
        for (before, members), (after, _) in zip(plain, changed, strict=True):
            stages, inputs = _stages(original, before, members)
            for stage in stages:
                if batch_bytes is not None and stage[0][0].kind == "experts":
                    replace_experts(after, [layer for (layer,) in stage], batch_bytes)
                    continue
                for group, hessian, sketch, drift in _drifted(quantized, after, stage, inputs, batches):
                    factor = factor_for(hessian := known(group, hessian), sketch, damping)
                    correction = CORRECTION * factor.solve(drift)
                    for layer in group:
                        weight = weight_of(layer)
                        replace(Target(layer, weight + weight @ correction, hessian, factor))
            after.advance()
            for layer in members:
                quantized.weights[layer].matrix = layer.matrix(model)  # frees the restored copy
    for (layer,), hessian, _ in _unseen(layers, seen, device):
        hessian = known([layer], hessian)
        quantize([Target(layer, layer.matrix(model).to(device).float(), hessian, HessianFactor.of(hessian))])
    return reach


def _stages(
    stream: Stream, passes: Lockstep, members: list[Layer]
) -> tuple[list[list[list[Layer]]], dict[Layer, list[Tensor]]]:
    """Runs a block, and gives its groups of layers stage by stage, with each group's inputs in host memory.

    A stage is one group, or the experts of one tensor. Two streams send different tokens to an expert, so an
    expert's drift is not defined, and its inputs are not kept.
    """
    sharing = _Sharing()
    inputs: dict[Layer, list[Tensor]] = defaultdict(list)

    def see(layer: Layer, x: Tensor) -> None:
        if sharing.leads(layer, x) and layer.kind != "experts":
            inputs[layer].append(x.to("cpu", copy=True))

    with stream.watching(members, see):
        passes.advance()
    stages = {
        first.path: [[one] for one in members if one.path == first.path]
        if first.kind == "experts"
        else [group]
        for first, group in sharing.groups.items()
    }
    return list(stages.values()), inputs


def _drifted(
    stream: Stream,
    passes: Lockstep,
    stage: list[list[Layer]],
    inputs: dict[Layer, list[Tensor]],
    fitted: Batches,
) -> Iterator[tuple[list[Layer], Tensor | None, Tensor | None, Tensor]]:
    """Each group of a stage, with its statistics and its drift behind the layers that are quantized so far."""
    moments = {first: (Inputs(first, stream.device), Moment(first, stream.device)) for first, *_ in stage}
    originals = inputs.pop(stage[0][0], [])
    one_each = len(originals) == len(passes.waiting)  # else it is an expert, or is called more than once

    def see(held_out: bool, layer: Layer, x: Tensor) -> None:
        own, drift = moments[layer]
        own.see(x, held_out)
        if one_each:
            if (before := originals.pop(0)).shape == x.shape and not held_out:
                drift.add(before.to(x.device).float() - x.float(), x)
            raise _StopError

    for number, call in enumerate(passes.waiting):
        with stream.watching(moments, partial(see, number >= len(fitted))), contextlib.suppress(_StopError):
            call.rehearse()
    for group in stage:
        own, drift = moments.pop(group[0])
        hessian, sketch = own.found(fitted)
        yield group, hessian, sketch, drift.total.zero_() if hessian is None else drift.mean()


def input_powers(model: nn.Module, layers: Sequence[Layer], batches: Batches) -> dict[Layer, Tensor]:
    """Each column's share of a token's squared input, summed over the tokens of a single pass.

    Tokens count alike. A few, such as the first, have inputs hundreds of times the others', and would be all
    that a plain sum sees.
    """
    stream = Stream(model, layers, batches)
    powers = {layer: torch.full((layer.columns,), 1e-12, device=stream.device) for layer in layers}

    def add(layer: Layer, x: Tensor) -> None:
        powers[layer] += nn.functional.normalize(x.flatten(0, -2).float(), dim=1).square().sum(dim=0)

    stream.watch(add)
    return powers
