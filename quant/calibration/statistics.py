"""The Hessian of each layer, E[x·xᵀ] over its inputs, gathered block by block."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from quant.calibration.stream import Block, Stream
from quant.layers import Layer
from quant.rounding import damped

# The share of the drift's correction that is applied. It is a regression on few tokens, and overfits in full.
CORRECTION = 0.25

Batches = Sequence[Mapping[str, Tensor]]
Hessians = Iterator[tuple[list[Layer], Tensor]]
"""Layers with the same input, and its Hessian."""


class _Moment:
    """The running mean of a·bᵀ over tokens."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.total, self.count = torch.zeros(columns, columns, device=device), 0

    def add(self, a: Tensor, b: Tensor) -> None:
        self.total.addmm_(a.T.float(), b.float())
        self.count += len(a)

    def mean(self) -> Tensor:
        return self.total.div_(max(1, self.count))


def _sharers(stages: Sequence[list[Layer]]) -> dict[Layer, list[Layer]]:
    """For each distinct input, one layer to watch and all the layers that are given it."""
    groups = ([[layer] for layer in stage] if stage[0].kind == "experts" else [stage] for stage in stages)
    return {group[0]: group for found in groups for group in found}


def _unseen(layers: Sequence[Layer], seen: set[Layer], device: torch.device) -> Hessians:
    """Embeddings, and layers that the data never reaches: all their columns count alike."""
    for layer in layers:
        if layer not in seen:
            yield [layer], torch.eye(layer.columns, device=device)


def hessians(model: nn.Module, layers: Sequence[Layer], batches: Batches) -> Hessians:
    """Those of the unquantized model. Only one block's are held at a time."""
    stream, device = Stream(model, layers, batches), next(model.parameters()).device
    seen: set[Layer] = set()
    for block in stream.blocks():
        sharers = _sharers(block.stages)
        moments = {layer: _Moment(layer.columns, device) for layer in sharers}
        stream.run(block, list(sharers), lambda _, layer, x, into=moments: into[layer].add(x, x), finish=True)  # type: ignore[misc]
        for layer, group in sharers.items():
            seen.update(group)
            yield group, moments.pop(layer).mean()
    yield from _unseen(layers, seen, device)


def quantize_in_sequence(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    quantize: Callable[[Layer, Tensor, Tensor], Tensor],
) -> None:
    """Calls `quantize(layer, target, hessian)`, which gives the restored matrix, in the order that layers run.

    A layer's input x̃ has passed through the layers quantized before it, and has drifted from the original x.
    Its target moves towards the matrix that maps x̃ closest to the original output: W + W·E[(x − x̃)·x̃ᵀ]·H⁻¹.
    """
    original, quantized = Stream(model, layers, batches), Stream(model, layers, batches)
    device = next(model.parameters()).device
    seen: set[Layer] = set()
    inputs: dict[tuple[int, Layer], Tensor] = {}
    moments: dict[Layer, tuple[_Moment, _Moment]] = {}

    def keep(batch: int, layer: Layer, x: Tensor) -> None:
        inputs.setdefault((batch, layer), x.to("cpu", copy=True))

    def gather(batch: int, layer: Layer, x: Tensor) -> None:
        hessian, drift = moments[layer]
        hessian.add(x, x)
        if (before := inputs.pop((batch, layer), None)) is not None:
            drift.add(before.to(device).float() - x.float(), x)

    for block in original.blocks():
        # The two streams send different tokens to an expert, so an expert's drift is not defined.
        original.run(
            block, [stage[0] for stage in block.stages if stage[0].kind != "experts"], keep, finish=True
        )
        for stage in block.stages:
            sharers = _sharers([stage])
            moments |= {
                first: (_Moment(first.columns, device), _Moment(first.columns, device)) for first in sharers
            }
            quantized.run(block, list(sharers), gather, finish=False)
            for first, group in sharers.items():
                hessian, drift = (moment.mean() for moment in moments.pop(first))
                correction = CORRECTION * torch.linalg.solve(damped(hessian), drift, left=False)
                for layer in group:
                    weight = layer.matrix(model).float()
                    quantized.replace(layer, quantize(layer, weight + weight @ correction, hessian))
                seen.update(group)
        quantized.run(block, [], gather, finish=True)
        for layer in (layer for stage in block.stages for layer in stage if block.path):
            quantized.replace(layer, layer.matrix(model))  # frees the restored copy; the block runs no more
    for (layer,), hessian in _unseen(layers, seen, device):
        quantize(layer, layer.matrix(model).float(), hessian)


def input_powers(model: nn.Module, layers: Sequence[Layer], batches: Batches) -> dict[Layer, Tensor]:
    """Each column's share of a token's squared input, summed over the tokens of a single pass.

    Tokens count alike. A few, such as the first, have inputs hundreds of times the others', and would be all
    that a plain sum sees.
    """
    stream, device = Stream(model, layers, batches), next(model.parameters()).device
    powers = {layer: torch.full((layer.columns,), 1e-12, device=device) for layer in layers}

    def add(batch: int, layer: Layer, x: Tensor) -> None:
        powers[layer] += nn.functional.normalize(x.float(), dim=1).square().sum(dim=0)

    stream.run(Block(None, []), stream.layers, add, finish=True)
    return powers
