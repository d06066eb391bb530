"""Statistics for a crew, each of whose workers stops only at the blocks that it has claimed."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from quant.algorithms.calibration.disk_cache import Entries, Folder
from quant.algorithms.calibration.stream import Stream
from quant.cache import Cache
from quant.config import disk
from quant.crew import Later, fetch, shared
from quant.models.cached_tensors import host_copy, keep_tensors, recall_tensors
from quant.models.layers import Layer
from quant.models.streaming import Lockstep
from quant.progress import advance, begin_pass


class Walk:
    """Takes the windows to one block after another. It begins again to reach one that it has passed."""

    def __init__(self, stream: Callable[[], Stream], layers: Sequence[Layer]) -> None:
        self._make, self._layers = stream, layers
        self._under_way: tuple[Stream, Generator[tuple[Lockstep, list[Layer]], None, None]] | None = None
        self._passed: set[Layer] = set()

    @cached_property
    def blocks(self) -> list[list[Layer]]:
        """The layers of each block. An embedding is in none, and comes last by itself."""
        inside = list(self._make().members().values()) if self._layers else []
        return inside + [[layer] for layer in self._layers if layer.kind == "embedding"]

    def to(self, members: list[Layer]) -> tuple[Stream, Lockstep | None]:
        """The windows in front of a block, through which the caller must take them. None if they never come to it."""
        if self._under_way is None or members[0] in self._passed:
            self.close()
            self._under_way = (stream := self._make()), stream.blocks()
        stream, stops = self._under_way
        for passes, found in stops if members[0] in stream.weights else ():
            self._passed.update(found)
            if found == members:
                return stream, passes
            passes.advance()
        return stream, None

    def close(self) -> None:
        """Lets go of the model's copy and of the windows' hidden states."""
        if self._under_way:
            self._under_way[1].close()
        self._under_way, self._passed = None, set()


class SharedHessians:
    """Hessians that a crew gathers once. Each lies on the node that gathered it, until another node needs it."""

    def __init__(
        self,
        folder: Folder,
        walk: Walk,
        gather: Callable[[list[Layer]], Entries],
        device: torch.device,
        on_device: Cache,
    ) -> None:
        self._folder, self._walk, self._gather = folder, walk, gather
        self._device, self._on_device = device, on_device
        self._groups: dict[Layer, list[Layer]] = {}

    def begin(self, most_bytes: int) -> bool:
        """Sees that all are gathered, unless the disk has no room for them."""
        if (groups := self._folder.groups()) is None:
            if not self._folder.has_room(most_bytes):
                return False
            begin_pass("Hessians")
            blocks, key = self._walk.blocks, self._folder.path.name
            with disk.in_background() as submit, contextlib.closing(self._walk):
                found = shared(
                    lambda block: [key, block[0].name], blocks, lambda b: self._keep(b, submit), submit
                )
                groups = [group for own in found for group in own]
            self._folder.list_all(groups)
        self._groups = {layer: group for group in groups for layer in group}
        return True

    def distance(self, layer: Layer) -> int:
        """0 if a layer's Hessian is on the device, 1 if it is on this node, and otherwise 2."""
        path = self._folder.file(self._groups[layer])
        return 0 if path in self._on_device else 1 if path.exists() else 2

    def of(self, layer: Layer) -> Tensor:
        """The entry of the layer's group. One that is lost or damaged is gathered again."""
        path = self._folder.file(group := self._groups[layer])
        if (value := self._on_device.pop(path)) is None:
            self._folder.touch()
            if found := fetch(path) and recall_tensors(path):
                value = found[0]["value"].to(self._device, copy=True)
            else:
                for each, made in self._gather(next(b for b in self._walk.blocks if layer in b)):
                    keep_tensors(self._folder.file(each), {"value": host_copy(made)})
                    value = made if each == group else value
        self._hold(group, value)
        return value

    def _keep(self, block: list[Layer], submit: Later) -> list[list[Layer]]:
        groups = []
        for group, value in self._gather(block):
            submit(partial(keep_tensors, self._folder.file(group), {"value": host_copy(value)}))
            self._hold(group, value.to(self._device))
            groups.append(group)
            del value  # the next one needs its room
        advance(self._walk.blocks.index(block) + 1, len(self._walk.blocks))
        return groups

    def _hold(self, group: list[Layer], value: Tensor) -> None:
        if value.nbytes <= self._on_device.unused:
            self._on_device.offer(self._folder.file(group), value, value.nbytes)
