"""The Hessian of each layer, E[x·xᵀ] over its inputs, gathered block by block."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.held_out import Sketch
from quant.algorithms.calibration.reach import tokens_needed
from quant.algorithms.calibration.stream import Batches, Stream
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.models.head import multiplies_into_float32
from quant.models.layers import Layer
from quant.models.streaming import Lockstep
from quant.products import add_product

# The share of the drift's correction that is applied. It is a regression on few tokens, and overfits in full.
CORRECTION = 0.25

_BAND = 512  # of a symmetric sum, bands of so many rows are computed from the diagonal on
_FEWEST_HELD_OUT = 16  # tokens, for an expert

Hessians = Iterator[tuple[list[Layer], Tensor | None, Tensor | None]]
"""Layers with the same input, its Hessian, and its `Sketch` on the held-out windows.

Each is None where its data never or hardly reaches the layers.
"""


class _StopError(Exception):
    """Ends the rehearsal of a block that has given what was wanted of it."""


class _Moment:
    """The running mean of a·bᵀ over tokens."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.total, self.count = (
            layer,
            torch.zeros(layer.columns, layer.columns, device=device),
            0,
        )

    def add(self, a: Tensor, b: Tensor) -> None:
        a, b = a.flatten(0, -2), b.flatten(0, -2)
        if a.dtype == b.dtype and multiplies_into_float32(a):
            self.total += torch.mm(a.T, b, out_dtype=torch.float32)
        else:
            self.total.addmm_(a.T.float(), b.float())
        self.count += len(a)

    def mean(self) -> Tensor:
        return self.total.div_(max(1, self.count))


class _Inputs(_Moment):
    """A layer's Hessian, and beside it the inputs that are held out of it."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        super().__init__(layer, device)
        self._sketch, self._banded = Sketch(layer.columns, device), device.type == "cpu"
        self._seen: list[Tensor | int] = [0, 0]
        """Some models give every expert all the tokens, with zeros for those that are routed elsewhere."""

    def see(self, x: Tensor, held_out: bool) -> None:
        whole, x = x, x.flatten(0, -2)
        self._seen[held_out] += x.any(dim=1).sum() if self.layer.kind == "experts" else len(x)
        if held_out:
            self._sketch.add(whole)
        elif self._banded:
            x = x.float()
            for start in range(0, x.shape[1], _BAND):
                add_product(
                    self.total[start : start + _BAND, start:], x[:, start : start + _BAND].T, x[:, start:]
                )
            self.count += len(x)
        else:
            self.add(x, x)

    def found(self, batches: Batches) -> tuple[Tensor | None, Tensor | None]:
        if not self._seen[0] >= tokens_needed(self.layer, batches):
            return None, None
        enough = self._seen[1] >= (_FEWEST_HELD_OUT if self.layer.kind == "experts" else 1)
        return mirrored(self.mean()) if self._banded else self.mean(), self._sketch.rows() if enough else None


def mirrored(matrix: Tensor) -> Tensor:
    """Fills the lower triangle from the upper, in place and in tiles that the processor's cache holds."""
    if not matrix.is_cpu:
        return matrix.triu_().add_(matrix.triu(1).T)
    for start in range(0, len(matrix), _BAND):
        rows = slice(start, start + _BAND)
        corner = matrix[rows, rows]
        corner.copy_(corner.triu() + corner.triu(1).T)
        for other in range(start + _BAND, len(matrix), _BAND):
            matrix[other : other + _BAND, rows] = matrix[rows, other : other + _BAND].T
    return matrix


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
) -> tuple[dict[Layer, list[Layer]], dict[Layer, _Inputs]]:
    sharing = _Sharing()
    inputs: dict[Layer, _Inputs] = {}

    def see(layer: Layer, x: Tensor) -> None:
        if sharing.leads(layer, x):
            if layer not in inputs:
                inputs[layer] = _Inputs(layer, stream.device)
            inputs[layer].see(x, passes.running >= fitted)

    with stream.watching(members, see):
        passes.advance()
    return sharing.groups, inputs


Quantize = Callable[[Layer, Tensor, Tensor, HessianFactor], Tensor]


def quantize_in_sequence(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    quantize: Quantize,
    held_out: Batches = (),
    damping: float | None = None,
) -> set[Layer]:
    """Calls `quantize(layer, target, hessian, factor)`, which gives the restored matrix, as the layers run.

    A layer's input x̃ has passed through the layers quantized before it, and has drifted from the original x.
    Its target moves towards the matrix that maps x̃ closest to the original output: W + W·E[(x − x̃)·x̃ᵀ]·H⁻¹.

    Returns the layers that the data never or hardly reached. Their target is their weight, and their Hessian is I.
    """
    original, quantized = (Stream(model, layers, [*batches, *held_out]) for _ in range(2))
    device = original.device
    seen: set[Layer] = set()
    unreached: set[Layer] = set()

    def known(group: list[Layer], hessian: Tensor | None) -> Tensor:
        if hessian is None:
            unreached.update(group)
        return torch.eye(group[0].columns, device=device) if hessian is None else hessian

    with contextlib.closing(original.blocks()) as plain, contextlib.closing(quantized.blocks()) as changed:  # type: ignore[type-var]
        for (before, members), (after, _) in zip(plain, changed, strict=True):
            stages, inputs = _stages(original, before, members)
            for stage in stages:
                for group, hessian, sketch, drift in _drifted(quantized, after, stage, inputs, batches):
                    factor = factor_for(hessian := known(group, hessian), sketch, damping)
                    correction = CORRECTION * factor.solve(drift)
                    for layer in group:
                        weight = quantized.weights[layer].restore().float()
                        quantized.replace(
                            layer, quantize(layer, weight + weight @ correction, hessian, factor)
                        )
                    seen.update(group)
            after.advance()
            for layer in members:
                quantized.weights[layer].matrix = layer.matrix(model)  # frees the restored copy
    for (layer,), hessian, _ in _unseen(layers, seen, device):
        hessian = known([layer], hessian)
        quantize(layer, layer.matrix(model).to(device).float(), hessian, HessianFactor.of(hessian))
    return unreached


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
    moments = {first: (_Inputs(first, stream.device), _Moment(first, stream.device)) for first, *_ in stage}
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
