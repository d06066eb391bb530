"""The Hessian of each layer, E[x·xᵀ] over its inputs, gathered block by block."""

import contextlib
from collections.abc import Iterator, Sequence, Set

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.moments import Inputs
from quant.algorithms.calibration.stream import Batches, Sharing, Stream
from quant.models.layers import Layer
from quant.models.streaming import Lockstep

Hessians = Iterator[tuple[list[Layer], Tensor | None, Tensor | None]]
"""Layers with the same input, its Hessian, and its `Sketch` on the held-out windows.

Each is None where its data never or hardly reaches the layers.
"""


def unseen(layers: Sequence[Layer], seen: set[Layer], device: torch.device) -> Hessians:
    """Layers that were never called, and embeddings, all of whose columns count alike."""
    for layer in layers:
        if layer not in seen:
            yield (
                [layer],
                torch.eye(layer.columns, device=device) if layer.kind == "embedding" else None,
                None,
            )


def hessians(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    held_out: Batches = (),
    done: Set[Layer] = frozenset(),
) -> Hessians:
    """Those of the unquantized model, after the first few whose layers are `done`. One block's are held at a time."""
    stream = Stream(model, layers, [*batches, *held_out])
    seen = set(done)
    with contextlib.closing(stream.blocks()) as blocks:
        for passes, members in blocks:
            left = [layer for layer in members if layer not in done]
            yield from _of_block(stream, passes, left, batches, seen)
    yield from unseen(layers, seen, stream.device)


def block_hessians(
    stream: Stream, passes: Lockstep | None, members: list[Layer], batches: Batches
) -> Hessians:
    """Those of the block in front of which the passes stand, if they came to it. `batches` are the fitted ones."""
    seen: set[Layer] = set()
    if passes:
        yield from _of_block(stream, passes, members, batches, seen)
    yield from unseen(members, seen, stream.device)


def _of_block(
    stream: Stream, passes: Lockstep, members: list[Layer], batches: Batches, seen: set[Layer]
) -> Hessians:
    groups, inputs = _gather(stream, passes, members, len(batches))
    for first, group in groups.items():
        seen.update(group)
        yield group, *inputs.pop(first).found(batches)


def _gather(
    stream: Stream, passes: Lockstep, members: list[Layer], fitted: int
) -> tuple[dict[Layer, list[Layer]], dict[Layer, Inputs]]:
    sharing = Sharing()
    inputs: dict[Layer, Inputs] = {}

    def see(layer: Layer, x: Tensor) -> None:
        if sharing.leads(layer, x):
            if layer not in inputs:
                inputs[layer] = Inputs(layer, stream.device)
            inputs[layer].see(x, passes.running >= fitted)

    with stream.watching(members, see):
        passes.advance()
    return sharing.groups, inputs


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
