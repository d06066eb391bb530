"""Running calibration data through a model one block at a time, with its layers' inputs in view."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from quant.models.layers import Layer
from quant.models.streaming import Lockstep, device_of, find_blocks
from quant.models.swap import install, shallow_copy
from quant.progress import advance
from quant.stored import DenseWeight, StoredWeight

Batches = Sequence[Mapping[str, Tensor]]
See = Callable[[Layer, Tensor], None]


def forward(model: nn.Module, batch: Mapping[str, Tensor]) -> Any:
    """Runs a batch on the model's device and in its type."""
    device, dtype = device_of(model), next(model.parameters()).dtype
    inputs = {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in batch.items()}
    return model(**inputs, use_cache=False)


class Sharing:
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


class Stream:
    """A copy of a model whose layers can be watched and replaced."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], batches: Batches) -> None:
        self.model: Any = shallow_copy(model)
        self.batches, self.device = batches, device_of(model)
        self.layers = [layer for layer in layers if layer.kind != "embedding"]
        self.weights: dict[Layer, StoredWeight] = {
            layer: DenseWeight(layer.matrix(model)) for layer in self.layers
        }
        self._dtype = next(model.parameters()).dtype
        install(self.model, self.weights)

    def members(self) -> dict[nn.Module, list[Layer]]:
        """The layers of each block. A layer outside the blocks, such as the head, is a block of its own."""
        blocks = set(find_blocks(self.model))
        members: dict[nn.Module, list[Layer]] = {}
        for (path, kind), layers in groupby(self.layers, key=lambda layer: (layer.path, layer.kind)):
            names = path.split(".")
            lineage = [self.model.get_submodule(".".join(names[: n + 1])) for n in range(len(names))]
            alone = lineage[-2] if kind == "experts" and len(lineage) > 1 else lineage[-1]
            block = next((module for module in lineage if module in blocks), alone)
            members.setdefault(block, []).extend(layers)
        return members

    def blocks(self) -> Generator[tuple[Lockstep, list[Layer]], None, None]:
        """Stops all batches in front of each block that has layers, and gives those layers.

        The caller takes the batches through the block with `advance`.
        """
        blocks, members = find_blocks(self.model), self.members()
        # The passes stop at the head too, so that no logits are made only to be thrown away.
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        stops, count = {*blocks, *members, *([] if head is None else [head])}, len(members)
        with Lockstep(stops, [partial(forward, self.model, batch) for batch in self.batches]) as passes:
            passes.advance()
            while members and passes.waiting:
                advance(count - len(members), count)
                if (block := passes.waiting[0].module) in members:
                    yield passes, members.pop(block)
                else:
                    passes.advance()

    def watch(self, see: See) -> None:
        """Runs all the batches, and shows `see` every layer's input."""
        for passes, members in self.blocks():
            with self.watching(members, see):
                passes.advance()

    def module_of(self, layer: Layer) -> nn.Module:
        """The module that gives a layer's output. In float32, the head multiplies without calling its stored weight."""
        head = self.model.get_output_embeddings()
        return head if getattr(head, "stored", None) is self.weights[layer] else self.weights[layer]

    def replace(self, layer: Layer, matrix: Tensor) -> None:
        """From now on the layer multiplies by this matrix."""
        self.weights[layer].matrix = matrix.to(self._dtype)

    def watching(self, layers: Iterable[Layer], see: See) -> contextlib.ExitStack:
        """Within this, `see` is shown each of these layers' input."""
        hooks = contextlib.ExitStack()
        for layer in layers:
            hook = self.weights[layer].register_forward_pre_hook(
                lambda _, args, layer=layer: see(layer, args[0])
            )
            hooks.enter_context(hook)
        return hooks
