"""Running calibration data through a model one block at a time, whatever its architecture."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from quant.layers import Layer
from quant.stored import DenseWeight, StoredWeight
from quant.swap import install, shallow_copy


class _StopError(Exception):
    """Ends a forward pass that has given what was wanted of it."""


@dataclass
class Block:
    """A member of one of the model's stacks of blocks, or (path None) a layer outside them."""

    path: str | None
    stages: list[list[Layer]]
    """In the order in which they run: layers that are given the same tensor, or the experts of one tensor."""


class Stream:
    """A copy of a model whose layers can be watched and replaced.

    Every pass starts at the model's own `forward`, so masks, positions and an encoder's output reach each
    block as the model means them to. Blocks that are done hand back their stack's latest output at once.
    """

    def __init__(
        self, model: nn.Module, layers: Sequence[Layer], batches: Sequence[Mapping[str, Tensor]]
    ) -> None:
        self.model, self.batches = shallow_copy(model), batches
        self.layers = [layer for layer in layers if layer.kind != "embedding"]
        self.weights: dict[Layer, StoredWeight] = {
            layer: DenseWeight(layer.matrix(model)) for layer in self.layers
        }
        self._parameter = next(model.parameters())
        install(self.model, self.weights)
        self._outputs: dict[str, list[Any]] = {}
        self._batch = 0

    def forward(self, batch: Mapping[str, Tensor]) -> Any:
        like = self._parameter
        inputs = {key: x.to(like) if x.is_floating_point() else x.to(like.device) for key, x in batch.items()}
        return self.model(**inputs, use_cache=False)

    def blocks(self) -> list[Block]:
        """The layers that run, by block and stage, learnt from one pass."""
        calls: list[tuple[Layer, object]] = []
        latest: list[Any] = [None, None]

        def note(layer: Layer, x: Tensor) -> None:
            if x is not latest[0]:
                latest[:] = x, object()
            calls.append((layer, layer.path if layer.kind == "experts" else latest[1]))

        with self._watching(self.layers, note):
            self.forward({key: value[:1] for key, value in self.batches[0].items()})
        found: dict[str, dict[object, list[Layer]]] = {}
        seen: set[str] = set()
        for layer, stage in calls:
            if layer.path not in seen:
                seen.add(layer.path)
                members = [other for other in self.layers if other.path == layer.path]
                found.setdefault(self._block_of(layer) or layer.name, {}).setdefault(stage, []).extend(
                    members
                )
        return [
            Block(self._block_of(stages[0][0]), stages)
            for stages in (list(s.values()) for s in found.values())
        ]

    def _block_of(self, layer: Layer) -> str | None:
        names = layer.path.split(".")
        for depth in range(1, len(names) - 1):
            if isinstance(self.model.get_submodule(".".join(names[:depth])), nn.ModuleList):
                return ".".join(names[: depth + 1])
        return None

    def run(
        self, block: Block, watched: Sequence[Layer], see: Callable[[int, Layer, Tensor], None], finish: bool
    ) -> None:
        """Shows `see` each watched layer's input [tokens, columns], batch by batch.

        With `finish`, the block is done from then on. Without, a pass may end at the first input seen.
        """
        outputs = []
        brief = not finish and all(layer.kind != "experts" for layer in watched)

        def seen(layer: Layer, x: Tensor) -> None:
            see(self._batch, layer, x.flatten(0, -2))
            if brief:
                raise _StopError

        def ended(_: nn.Module, args: object, output: Any) -> None:
            outputs.append(output)
            raise _StopError

        with self._watching(watched, seen), contextlib.ExitStack() as hooks:
            if block.path:
                hooks.enter_context(self.model.get_submodule(block.path).register_forward_hook(ended))
            for self._batch, batch in enumerate(self.batches):  # noqa: B020
                with contextlib.suppress(_StopError):
                    self.forward(batch)
        if finish and block.path:
            self._replay(block.path, outputs)

    def _replay(self, path: str, outputs: list[Any]) -> None:
        stack, _, place = path.rpartition(".")
        self._outputs[stack] = outputs
        members = list(self.model.get_submodule(stack).children())
        for member in members[: int(place) + 1]:  # also those without a selected layer
            member.forward = lambda *_, **__: self._outputs[stack][self._batch]  # type: ignore[method-assign]

    def replace(self, layer: Layer, matrix: Tensor) -> None:
        """From now on the layer multiplies by this matrix."""
        weight = self.weights[layer]
        weight.matrix = matrix.to(self._parameter.dtype)

    def _watching(
        self, layers: Iterable[Layer], see: Callable[[Layer, Tensor], None]
    ) -> contextlib.ExitStack:
        hooks = contextlib.ExitStack()
        for layer in layers:
            hook = self.weights[layer].register_forward_pre_hook(
                lambda _, args, layer=layer: see(layer, args[0])
            )
            hooks.enter_context(hook)
        return hooks
