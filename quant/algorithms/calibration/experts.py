"""The statistics of stacked experts, a batch at a time. An expert that lacks tokens borrows some of its block's.

The borrowed tokens go through the expert itself. The inputs of its down projection are its own activations, of which
the other experts' Hessians say nothing.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.held_out import SKETCH_ROWS
from quant.algorithms.calibration.moments import Inputs
from quant.algorithms.calibration.reach import Reach, tokens_needed
from quant.algorithms.calibration.routing import Routing
from quant.algorithms.calibration.stream import Batches, Stream
from quant.algorithms.gptq import FIRST_ROWS, HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.models.footprint import MOST_BATCH_BYTES, quantizing_bytes
from quant.models.layers import Layer
from quant.models.original import Original
from quant.models.streaming import Lockstep

_ENOUGH_HELD_OUT = 32  # tokens, to judge an expert by its own alone
_FEWEST_SENT = 1024
_CPU_BATCH_BYTES = 1 << 30

Found = list[tuple[Layer, Tensor, HessianFactor]]
"""Some experts of one tensor, each with its Hessian and its factor."""


def batch_bytes(original: Original) -> float:
    """What the work on one batch may take. On a CPU it is fixed, so that streaming changes no digit."""
    if original.device.type == "cpu":
        return _CPU_BATCH_BYTES
    return min(MOST_BATCH_BYTES, original.trial_bytes / 8)


def expert_statistics(
    stream: Stream,
    passes: Lockstep | None,
    members: list[Layer],
    fitted: Batches,
    room: float,
    damping: float | None,
    reach: Reach,
) -> Iterator[Found]:
    """Those of the block in front of which the passes stand, if they came to it."""
    if passes is None:
        yield from (_unreached(layer, stream.device, reach) for layer in members)
        return
    experts = BlockExperts(stream, members)
    with experts.watching(lambda: passes.running >= len(fitted)):
        passes.advance()
    yield from experts.batches(fitted, room, damping, reach)


def _unreached(layer: Layer, device: torch.device, reach: Reach) -> Found:
    reach.unreached.add(layer)
    identity = torch.eye(layer.columns, device=device)
    return [(layer, identity, HessianFactor.of(identity))]


class BlockExperts:
    """Gathers the inputs of some of a block's experts."""

    def __init__(self, stream: Stream, layers: Sequence[Layer]) -> None:
        self._stream = stream
        self._inputs = {layer: Inputs(layer, stream.device) for layer in layers}
        self._tensors: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._tensors[layer.path].append(layer)
        self._routings = {
            _owner(own[0]): Routing(stream.model.get_submodule(_owner(own[0])), len(own))
            for own in self._tensors.values()
        }

    def watching(self, held_out: Callable[[], bool]) -> contextlib.ExitStack:
        """Within this the block is run. `held_out` tells whether the windows that are running are."""
        hooks = self._stream.watching(self._inputs, lambda layer, x: self._inputs[layer].see(x, held_out()))

        def see(routing: Routing, _: nn.Module, args: object, kwargs: object) -> None:
            routing.see(args, kwargs, held_out())

        for routing in self._routings.values():
            hooks.enter_context(
                routing.module.register_forward_pre_hook(partial(see, routing), with_kwargs=True)
            )
        return hooks

    def batches(self, fitted: Batches, room: float, damping: float | None, reach: Reach) -> Iterator[Found]:
        """Each tensor's experts in even batches, the work on which takes at most `room` bytes, or one at a time."""
        device = self._stream.device
        counts = [
            torch.as_tensor(count, device=device) for each in self._inputs.values() for count in each.seen
        ]
        own = dict(zip(self._inputs, torch.stack(counts).view(-1, 2).tolist(), strict=True))
        tokens = self._borrow(own)
        for layers in self._tensors.values():
            rows, columns, needed = layers[0].rows, layers[0].columns, tokens_needed(layers[0], fitted)
            known = []
            for layer in layers:
                borrows, rare = tokens[layer][0] > own[layer][0], own[layer][0] < needed
                if rare and not borrows:
                    del self._inputs[layer]
                    yield _unreached(layer, device, reach)
                    continue
                known.append(layer)
                reach.borrowing.update([layer] * borrows)
                reach.rare.update([layer] * rare)
            count = -(-len(known) // max(1, int(room // quantizing_bytes(rows * columns, columns**2))))
            for number in range(count):
                batch = known[number * len(known) // count : (number + 1) * len(known) // count]
                yield self._factored(batch, [tokens[layer] for layer in batch], damping)

    def _borrow(self, own: dict[Layer, list[int]]) -> dict[Layer, list[float]]:
        """Adds a sample of the block's tokens, so weighted that it makes up what each layer lacks.

        Returns the fitted and the held-out tokens that each layer's sums then stand for.
        """
        tokens = {layer: [*map(float, counts)] for layer, counts in own.items()}
        for owner, routing in self._routings.items():
            layers = [layer for layer in own if _owner(layer) == owner]
            totals = routing.count(False), routing.count(True)
            lacking = {layer: _lacking(own[layer], totals, layer.columns) for layer in layers}
            most = max(_FEWEST_SENT, *(layer.columns for layer in layers)), SKETCH_ROWS - FIRST_ROWS
            for held_out in (False, True):
                if wanted := {layer: both[held_out] for layer, both in lacking.items() if both[held_out]}:
                    for layer in self._send(routing, wanted, held_out, most[held_out]):
                        tokens[layer][held_out] += wanted[layer]
        return tokens

    def _send(self, routing: Routing, wanted: dict[Layer, float], held_out: bool, most: int) -> set[Layer]:
        """Has a sample count as so many tokens for each layer, and returns the layers that it came to."""
        sample, reached = routing.sample(held_out, most), set()

        def see(layer: Layer, x: Tensor) -> None:
            x = x.float() if held_out else x  # only these are scaled up, which float16 may not hold
            self._inputs[layer].see(x * (wanted[layer] / len(sample)) ** 0.5, held_out)
            reached.add(layer)

        with self._stream.watching(wanted, see):
            routing.send(sample, sorted({layer.expert or 0 for layer in wanted}))
        return reached

    def _factored(self, layers: list[Layer], tokens: list[list[float]], damping: float | None) -> Found:
        inputs = [self._inputs.pop(layer) for layer in layers]
        counts = torch.tensor(tokens, device="cpu").clamp(min=1).to(self._stream.device)[..., None, None]
        hessians, held_out = torch.stack([each.summed() for each in inputs]).div_(counts[:, 0]), None
        if all(held for _, held in tokens):
            held_out = torch.stack([each.sketch.sums for each in inputs]).div_(counts[:, 1].sqrt())
        del inputs
        factor = factor_for(hessians, held_out, damping)
        return [(layer, hessians[place], factor[place]) for place, layer in enumerate(layers)]


def _owner(layer: Layer) -> str:
    return layer.path.rpartition(".")[0]


def _lacking(own: Sequence[int], block: Sequence[int], columns: int) -> tuple[float, float]:
    """The fitted and the held-out tokens that a layer borrows. It wants one for each input, if the block has them."""
    fitted = max(0, min(columns, block[0]) - own[0])
    in_proportion = fitted * block[1] / max(1, block[0])
    return fitted, max(in_proportion, min(_ENOUGH_HELD_OUT, block[1]) - own[1])
