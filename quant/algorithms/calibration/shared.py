"""Calibration data, and the statistics that all trials on it share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.algorithms.calibration.disk_cache import Entries, cached_on_disk
from quant.algorithms.calibration.sensitivity import embedding_sensitivity, sensitivities
from quant.algorithms.calibration.stream import Batches
from quant.algorithms.gptq import HessianFactor
from quant.cache import Cache
from quant.config.trial import digest
from quant.models.layers import Layer
from quant.models.original import Original
from quant.progress import in_phase


@dataclass(frozen=True)
class Calibration:
    """The model's inputs on calibration data."""

    batches: Batches
    key: str | None = None
    """Names the model and the data, so that statistics are shared through the node's disk."""
    on_device: Cache | None = None
    """Keeps the statistics for this worker's next trial, if the device has room."""
    unreached: set[Layer] = field(default_factory=set)
    """The layers, among those whose statistics have been given out, that the data never or hardly reaches."""

    def hessians(
        self, original: Original, layers: Sequence[Layer]
    ) -> Iterator[tuple[list[Layer], Tensor, HessianFactor]]:
        """The layers that share an input, its Hessian in the unquantized model, and the Hessian's factor.

        An unreached layer gets the identity, under which all columns count alike and GPTQ is plain rounding.
        """

        def gather() -> Entries:
            for group, hessian in statistics.hessians(original.copy(), layers, self.batches):
                yield (
                    group,
                    torch.empty(0) if hessian is None else _packed(hessian, HessianFactor.of(hessian)),
                )

        size = sum(4 * layer.columns * (layer.columns + 1) for layer in layers)
        for group, packed in self._shared("reached", layers, original.device, gather, size):
            if len(packed):
                yield group, *_unpacked(packed)
            else:
                self.unreached.update(group)
                identity = torch.eye(group[0].columns, device=original.device)
                yield group, identity, HessianFactor.of(identity)

    def sensitivities(self, original: Original, layers: Sequence[Layer], seed: int) -> dict[Layer, Tensor]:
        """The Fisher information of each layer's outputs."""
        found = self._shared(
            f"sensitivities{seed}",
            layers,
            original.device,
            lambda: sensitivities(original.copy(), layers, self.batches, seed),
            sum(4 * layer.rows for layer in layers),
        )
        return {group[0]: value for group, value in found}

    def embedding_sensitivity(self, original: Original, seed: int) -> Tensor:
        """The Fisher information of each column of one token's embedding."""

        def gather() -> Entries:
            yield [], embedding_sensitivity(original.copy(), self.batches, seed)

        ((_, found),) = self._shared(f"embedding{seed}", [], original.device, gather, 0)
        return found

    def derived(
        self, about: object, layers: Sequence[Layer], work_out: Callable[[], Mapping[Layer, Tensor]]
    ) -> dict[Layer, list[float]]:
        """A few numbers for each layer that follow from these statistics, and that are shared as they are.

        `about` is JSON data that names everything else that they depend on.
        """

        def gather() -> Entries:
            found = work_out()
            yield [], torch.cat([found[layer] for layer in layers]).cpu()
            yield [], torch.tensor([len(found[layer]) for layer in layers], device="cpu")
            yield [layer for layer in layers if layer in self.unreached], torch.empty(0, device="cpu")

        (_, values), (_, counts), (unreached, _) = self._shared(
            f"derived{digest(about)}", layers, torch.device("cpu"), gather, 0
        )
        self.unreached.update(unreached)
        return {
            layer: part.tolist() for layer, part in zip(layers, values.split(counts.tolist()), strict=True)
        }

    def _shared(
        self,
        name: str,
        layers: Sequence[Layer],
        device: torch.device,
        gather: Callable[[], Entries],
        most_bytes: int,
    ) -> Entries:
        if self.key is None:
            yield from gather()
            return
        key, cache = (
            f"{self.key}-{name}-{digest([layer.name for layer in layers])}",
            self.on_device or Cache(0),
        )
        kept: list[tuple[list[Layer], Tensor]] = []
        size = 0
        for entry in cache.pop(key) or in_phase(
            "calibration", cached_on_disk(key, layers, device, gather, most_bytes)
        ):
            size += entry[1].nbytes
            kept = [*kept, entry] if size <= cache.room else []
            cache.make_room(size if kept else 0)
            yield entry
        cache.offer(key, kept, size)


def _packed(hessian: Tensor, factor: HessianFactor) -> Tensor:
    """A Hessian is symmetric and its factor triangular, so one square holds both. A last row holds the costs."""
    return torch.cat([hessian.triu().add_(factor.carry.tril(-1)), factor.cost[None]])


def _unpacked(packed: Tensor) -> tuple[Tensor, HessianFactor]:
    square = packed[:-1]
    order = square.diagonal().argsort(descending=True, stable=True)
    return square.triu().add_(square.triu(1).T), HessianFactor(order, square, packed[-1])
