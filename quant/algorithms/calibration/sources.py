"""Where each layer's statistics come from: a pass of this worker's, the node's disk, or a crew."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.algorithms.calibration.by_blocks import SharedHessians, Walk
from quant.algorithms.calibration.disk_cache import Entries, Folder
from quant.algorithms.calibration.experts import Found, batch_bytes, expert_statistics
from quant.algorithms.calibration.held_out import SKETCH_ROWS
from quant.algorithms.calibration.moments import mirrored
from quant.algorithms.calibration.reach import Reach
from quant.algorithms.calibration.stream import Batches, Stream
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.cache import Cache
from quant.models.layers import Layer
from quant.models.original import Original
from quant.progress import begin_pass, in_phase, phase

T = TypeVar("T")


@dataclass
class Statistics:
    """What calibration found of the input that some layers share."""

    upper: Tensor
    """A square that equals the Hessian only on and above its diagonal."""
    factor: HessianFactor
    whole: bool = False
    """Whether `upper` equals it everywhere."""

    @cached_property
    def hessian(self) -> Tensor:
        """The whole Hessian, which may take a copy."""
        return self.upper if self.whole else mirrored(self.upper.clone())


Batch = list[tuple[Layer, Statistics]]
"""One layer, or as many experts of one tensor as can be worked on at once."""


class Source(NamedTuple):
    """Layers whose statistics come together, and which one worker of a crew therefore works on."""

    layers: Sequence[Layer]
    batches: Callable[[], Iterator[Batch]]


@dataclass
class Sources:
    """The sources for one pass over a model's statistics. They are used until it is closed."""

    original: Original
    fitted: Batches
    held_out: Batches
    damping: float | None
    reach: Reach
    accurately: Callable[[], AbstractContextManager[None]]
    """The products of the passes are made within this."""

    def __post_init__(self) -> None:
        self._walks: list[Walk] = []

    def close(self) -> None:
        for walk in self._walks:
            walk.close()

    def alone(self, layers: Sequence[Layer], wanted: Set[Layer], kept: Callable[..., Entries]) -> Source:
        """All the layers in one pass, whose entries are `kept` as by `cached_on_disk`."""

        def gather(done: Set[Layer] = frozenset()) -> Entries:
            begin_pass("Hessians")
            found = statistics.hessians(self.original.copy(), layers, self.fitted, self.held_out, done)
            return self._entries(found)

        some = wanted if len(wanted) < len(layers) else None
        return self._source(layers, wanted, partial(kept, gather, _most_bytes(layers), gather, some))

    def in_crew(
        self, layers: Sequence[Layer], wanted: Set[Layer], folder: Folder, on_device: Cache
    ) -> list[Source]:
        """Each layer is one, once the crew has gathered them all. If the disk has no room, each block is one."""
        walk = self._walk(layers)

        def gather(block: list[Layer]) -> Entries:
            def found() -> statistics.Hessians:
                yield from statistics.block_hessians(*walk.to(block), block, self.fitted)

            return in_phase("calibration", self._entries(found()), "Hessians")

        def read(layer: Layer) -> Entries:
            with phase("calibration"):
                value = kept.of(layer)
            yield [layer], value

        kept = SharedHessians(folder, walk, gather, self.original.device, on_device)
        with phase("calibration"):
            on_disk = kept.begin(_most_bytes(layers))
        if not on_disk:
            return [
                self._source(block, wanted, partial(gather, block))
                for block in walk.blocks
                if wanted & {*block}
            ]
        # The largest come first, so that no worker is left with one of them at the end.
        order = sorted(layers, key=lambda layer: (kept.distance(layer), -layer.rows * layer.columns))
        return [self._source([layer], wanted, partial(read, layer)) for layer in order if layer in wanted]

    def of_experts(self, layers: Sequence[Layer]) -> list[Source]:
        """Each block's stacked experts."""
        others, walk, room = [*self._walks], self._walk(layers), batch_bytes(self.original)

        def gather(block: list[Layer]) -> Iterator[Found]:
            for other in others:
                other.close()
            yield from expert_statistics(*walk.to(block), block, self.fitted, room, self.damping, self.reach)

        def batches(block: list[Layer]) -> Iterator[Batch]:
            for batch in in_phase("calibration", self._made_accurately(gather(block)), "Hessians"):
                yield [(layer, Statistics(hessian, factor, whole=True)) for layer, hessian, factor in batch]

        return [Source(block, partial(batches, block)) for block in walk.blocks]

    def _walk(self, layers: Sequence[Layer]) -> Walk:
        original, windows = self.original, [*self.fitted, *self.held_out]
        self._walks.append(Walk(lambda: Stream(original.copy(), layers, windows), layers))
        return self._walks[-1]

    def _made_accurately(self, found: Iterator[T]) -> Iterator[T]:
        """It leaves the products of the items' user alone."""

        def following() -> T | None:
            with self.accurately():
                return next(found, None)

        return iter(following, None)

    def _entries(self, found: statistics.Hessians) -> Entries:
        for group, hessian, held_out in self._made_accurately(found):
            yield (
                group,
                torch.empty(0) if hessian is None else _packed(hessian, factor_for(hessian, held_out)),
            )

    def _source(self, layers: Sequence[Layer], wanted: Set[Layer], entries: Callable[[], Entries]) -> Source:
        def batches() -> Iterator[Batch]:
            for group, packed in entries():
                if not (group := [layer for layer in group if layer in wanted]):
                    continue
                if len(packed):
                    found = _unpacked(packed)
                    if self.damping is not None:
                        found.factor = factor_for(found.hessian, found.factor.held_out, self.damping)
                else:
                    self.reach.unreached.update(group)
                    identity = torch.eye(group[0].columns, device=self.original.device)
                    found = Statistics(identity, HessianFactor.of(identity))
                yield from ([(layer, found)] for layer in group)

        return Source([layer for layer in layers if layer in wanted], batches)


def _most_bytes(layers: Sequence[Layer]) -> int:
    return sum(4 * layer.columns * (layer.columns + 3 + SKETCH_ROWS) for layer in layers)


def _packed(hessian: Tensor, factor: HessianFactor) -> Tensor:
    """A Hessian is symmetric and its factor triangular, so one square holds both. Further rows hold the rest."""
    rest = [factor.cost[None]]
    if factor.held_out is not None:
        rest += [factor.expected_costs, factor.held_out]
    packed = torch.cat([hessian, *rest])
    packed[: len(hessian)].triu_().add_(factor.carry.tril_(-1))
    return packed


def _unpacked(packed: Tensor) -> Statistics:
    square, rest = packed[: packed.shape[1]], packed[packed.shape[1] :]
    order = square.diagonal().argsort(descending=True, stable=True)
    held_out = (rest[3:], rest[1:3]) if len(rest) > 1 else ()
    return Statistics(square, HessianFactor(order, square, rest[0], *held_out))
