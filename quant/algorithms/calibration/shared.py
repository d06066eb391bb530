"""Calibration data, and the statistics that all trials on it share."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.algorithms.calibration.disk_cache import Entries, cached_on_disk
from quant.algorithms.calibration.experts import batch_bytes, expert_statistics
from quant.algorithms.calibration.guidance import token_weights
from quant.algorithms.calibration.held_out import SKETCH_ROWS, divided
from quant.algorithms.calibration.moments import mirrored
from quant.algorithms.calibration.reach import Reach
from quant.algorithms.calibration.sensitivity import embedding_sensitivity, sensitivities
from quant.algorithms.calibration.sequential import Quantize, quantize_in_sequence
from quant.algorithms.calibration.stream import Batches
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.cache import Cache
from quant.config.trial import digest
from quant.errors import UnsupportedError
from quant.models.layers import Layer
from quant.models.original import Original
from quant.products import Accuracy, accurate_to
from quant.progress import advance, begin_pass, in_phase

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


@dataclass(frozen=True)
class Calibration:
    """The model's inputs on calibration data."""

    batches: Batches
    key: str | None = None
    """Names the model and the data, so that statistics are shared through the node's disk."""
    on_device: Cache | None = None
    """Keeps the statistics for this worker's next trial, if the device has room."""
    reach: Reach = field(default_factory=Reach)
    """It covers the layers whose statistics have been given out."""
    holds_out: bool = True
    """Without it, all windows go into the Hessians, every product is torch's own, and each expert is a layer like
    any other. That makes old rows again."""
    unscored: int = 0
    """The predictions at a window's start that no score counts, as a prompt's first, and that so weigh nothing."""

    @cached_property
    def _divided(self) -> tuple[Batches, Batches]:
        return divided(self.batches) if self.holds_out else (self.batches, [])

    @property
    def tokens(self) -> int:
        """Those of all the windows of text."""
        return sum(batch["input_ids"].numel() for batch in self.batches if "input_ids" in batch)

    def check_text(self, setting: str) -> None:
        """Refuses a setting that needs windows of tokens, unless these are."""
        if any(batch.keys() != {"input_ids"} for batch in self.batches):
            raise UnsupportedError(f"{setting} needs a text model")

    def accurate_to(self, accuracy: Accuracy) -> AbstractContextManager[None]:
        """Allows faster products for a pass over these windows."""
        return accurate_to(accuracy if self.holds_out else "plain")

    def hessians(
        self,
        original: Original,
        layers: Sequence[Layer],
        damping: float | None = None,
        experts: bool = True,
        without: Set[Layer] = frozenset(),
    ) -> Iterator[Batch]:
        """Each layer with the statistics of its input in the unquantized model.

        The layers that the caller does `without`, which are no stacked experts, are left out and not read from disk.

        An unreached layer gets the identity, under which all columns count alike and GPTQ is plain rounding.
        Stacked `experts` come last. Their Hessians are kept nowhere: they are many times the size of the model, and
        a pass over the windows is quicker than reading them.
        """
        stacked = [layer for layer in layers if self.holds_out and layer.kind == "experts"]
        others = [layer for layer in layers if not (self.holds_out and layer.kind == "experts")]
        if wanted := set(others) - without:
            yield from self._kept_hessians(original, others, damping, wanted)
        if stacked and experts:
            found = expert_statistics(
                original.copy(), stacked, *self._divided, batch_bytes(original), damping, self.reach
            )
            for batch in in_phase("calibration", self._accurately(found), "Hessians"):
                yield [(layer, Statistics(hessian, factor, whole=True)) for layer, hessian, factor in batch]

    def _accurately(self, found: Iterator[T]) -> Iterator[T]:
        """Makes each item with products of float32's accuracy, and leaves its user's products alone."""

        def following() -> T | None:
            with self.accurate_to("float32"):
                return next(found, None)

        return iter(following, None)

    def _kept_hessians(
        self, original: Original, layers: Sequence[Layer], damping: float | None, wanted: Set[Layer]
    ) -> Iterator[Batch]:
        def gather(done: Set[Layer] = frozenset()) -> Entries:
            begin_pass("Hessians")
            found = statistics.hessians(original.copy(), layers, *self._divided, done)
            for group, hessian, held_out in self._accurately(found):
                yield (
                    group,
                    torch.empty(0) if hessian is None else _packed(hessian, factor_for(hessian, held_out)),
                )

        size = sum(4 * layer.columns * (layer.columns + 3 + SKETCH_ROWS) for layer in layers)
        some = wanted if len(wanted) < len(layers) else None
        for group, packed in self._shared("shrunk", layers, original.device, gather, size, gather, some):
            if not (group := [layer for layer in group if layer in wanted]):
                continue
            if len(packed):
                found = _unpacked(packed)
                if damping is not None:
                    found.factor = factor_for(found.hessian, found.factor.held_out, damping)
            else:
                self.reach.unreached.update(group)
                identity = torch.eye(group[0].columns, device=original.device)
                found = Statistics(identity, HessianFactor.of(identity))
            yield from ([(layer, found)] for layer in group)

    def in_sequence(
        self,
        original: Original,
        layers: Sequence[Layer],
        quantize: Quantize,
        damping: float | None,
        weights: Mapping[Layer, Sequence[Tensor]] | None = None,
    ) -> Reach:
        """Runs `quantize_in_sequence` on these windows, with any `token_weights`."""
        begin_pass("inputs in sequence")
        fitted, held_out = self._divided
        room = batch_bytes(original) if self.holds_out else None
        with self.accurate_to("float32"):
            return quantize_in_sequence(
                original.copy(), layers, fitted, quantize, held_out, damping, room, weights
            )

    def token_weights(
        self, original: Original, layers: Sequence[Layer], seed: int
    ) -> dict[Layer, list[Tensor]]:
        """What each token of each batch counts for in a layer's Hessian. The held-out batches come last."""
        batches = [batch for part in self._divided for batch in part]
        self.check_text("guided")

        def gather() -> Entries:
            begin_pass("token weights")
            with self.accurate_to("bfloat16"):
                found = list(token_weights(original.copy(), layers, batches, seed, self.unscored))
            yield from found

        sizes = [batch["input_ids"].numel() for batch in batches]
        found = self._shared(f"tokens{seed}", layers, original.device, gather, 4 * sum(sizes) * len(layers))
        return {layer: list(weights.split(sizes)) for group, weights in found for layer in group}

    def sensitivities(self, original: Original, layers: Sequence[Layer], seed: int) -> dict[Layer, Tensor]:
        """The Fisher information of each layer's outputs."""

        def gather() -> Entries:
            begin_pass("sensitivities")
            with self.accurate_to("bfloat16"):
                found = list(
                    sensitivities(original.copy(), layers, self.batches, seed, self.unscored, self.holds_out)
                )
            yield from found

        size = sum(4 * layer.rows for layer in layers)
        found = self._shared(f"fisher{seed}", layers, original.device, gather, size)
        return {
            layer: own
            for group, value in found
            for layer, own in zip(group, value.view(len(group), 2, -1), strict=True)
        }

    def embedding_sensitivity(self, original: Original, seed: int, path: str = "") -> Tensor:
        """The Fisher information of each column of one token's embedding."""

        def gather() -> Entries:
            begin_pass("embedding sensitivities")
            with self.accurate_to("bfloat16"):
                found = embedding_sensitivity(original.copy(), self.batches, seed, path)
            yield [], found

        ((_, found),) = self._shared(f"embedding{seed}{path}", [], original.device, gather, 0)
        return found

    def derived(
        self,
        about: object,
        original: Original,
        layers: Sequence[Layer],
        damping: float | None,
        work_out: Callable[[Batch], Sequence[Tensor]],
    ) -> dict[Layer, list[float]]:
        """A few numbers for each layer that follow from its statistics, and that are shared as they are.

        `about` is JSON data that names everything else that they depend on.
        """

        def gather() -> Entries:
            begin_pass("errors of the formats")
            found: dict[Layer, Tensor] = {}
            for batch in self.hessians(original, layers, damping):
                advance(len(found), len(layers))
                found.update(zip((layer for layer, _ in batch), work_out(batch), strict=True))
            yield [], torch.cat([found[layer] for layer in layers]).cpu()
            yield [], torch.tensor([len(found[layer]) for layer in layers], device="cpu")
            yield [layer for layer in layers if layer in self.reach.unreached], torch.empty(0, device="cpu")

        (_, values), (_, counts), (unreached, _) = self._shared(
            f"derived{digest(about)}", layers, torch.device("cpu"), gather, 0
        )
        self.reach.unreached.update(unreached)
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
        resume: Callable[[set[Layer]], Entries] | None = None,
        wanted: Set[Layer] | None = None,
    ) -> Entries:
        """As `cached_on_disk`. The device keeps the entries only if all were asked for."""
        if self.key is None:
            yield from gather()
            return
        key, cache = (
            f"{self.key}-{name}-{digest([layer.name for layer in layers])}",
            self.on_device or Cache(0),
        )
        if wanted is not None and key not in cache:
            cache = Cache(0)
        kept: list[tuple[list[Layer], Tensor]] = []
        size = 0
        for entry in cache.pop(key) or in_phase(
            "calibration", cached_on_disk(key, layers, device, gather, most_bytes, resume, wanted)
        ):
            size += entry[1].nbytes
            kept = [*kept, entry] if size <= cache.room else []
            cache.make_room(size if kept else 0)
            yield entry
        cache.offer(key, kept, size)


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
