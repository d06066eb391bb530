"""Calibration data, and the statistics that all trials on it share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from quant.algorithms.calibration.disk_cache import Entries, Folder, cached_on_disk
from quant.algorithms.calibration.experts import batch_bytes
from quant.algorithms.calibration.guidance import token_weights
from quant.algorithms.calibration.held_out import divided
from quant.algorithms.calibration.reach import Reach
from quant.algorithms.calibration.sensitivity import embedding_sensitivity, sensitivities
from quant.algorithms.calibration.sequential import Quantize, quantize_in_sequence
from quant.algorithms.calibration.sources import Batch, Source, Sources
from quant.algorithms.calibration.stream import Batches
from quant.cache import Cache
from quant.config.trial import digest
from quant.crew import Later, in_crew, is_first, shared
from quant.errors import UnsupportedError
from quant.models.layers import Layer
from quant.models.original import Original
from quant.products import Accuracy, accurate_to
from quant.progress import advance, begin_pass, in_phase

T = TypeVar("T")
# Raise it when a statistic, or the way in which its files are named, changes. A node's older ones are then not read.
_VERSION = 2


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

    def hessians(self, original: Original, layers: Sequence[Layer]) -> Iterator[Batch]:
        """Each layer with the statistics of its input in the unquantized model.

        An unreached layer gets the identity, under which all columns count alike and GPTQ is plain rounding.
        Stacked experts come last. Their Hessians are kept nowhere: they are many times the size of the model, and
        a pass over the windows is quicker than reading them.
        """
        with self._sources(original, layers, None, experts=True, without=frozenset()) as sources:
            for source in sources:
                yield from source.batches()

    def worked_on(
        self,
        name: Callable[[Layer], object] | None,
        work: Callable[[Batch], T],
        original: Original,
        layers: Sequence[Layer],
        damping: float | None = None,
        experts: bool = True,
        without: Set[Layer] = frozenset(),
        later: Later | None = None,
    ) -> Iterator[tuple[list[Layer], T]]:
        """The layers of each batch of `hessians`, with what `work` makes of it. A crew divides them, as in `shared`.

        The layers that the caller does `without`, which are no stacked `experts`, are left out and not read from disk.
        """

        def through(number: int) -> Iterator[tuple[list[Layer], T, Reach]]:
            done = len(layers) - sum(len(source.layers) for source in sources[number:])
            for batch in sources[number].batches():
                advance(done, len(layers))
                own, done = [layer for layer, _ in batch], done + len(batch)
                yield own, work(batch), self.reach.of(own)
                del batch  # the next one needs its room

        def named(number: int) -> object:
            return name and [self.key, damping, *map(name, sources[number].layers)]

        with self._sources(original, layers, damping, experts, without) as sources:
            found = shared(named if name and self.key else None, range(len(sources)), through, later)
            for own, value, reach in chain.from_iterable(found):
                self.reach.update(reach)
                yield own, value

    @contextlib.contextmanager
    def _sources(
        self,
        original: Original,
        layers: Sequence[Layer],
        damping: float | None,
        experts: bool,
        without: Set[Layer],
    ) -> Iterator[list[Source]]:
        stacked = [layer for layer in layers if self.holds_out and layer.kind == "experts"]
        others = [layer for layer in layers if not (self.holds_out and layer.kind == "experts")]
        sources = Sources(original, *self._divided, damping, self.reach, partial(self.accurate_to, "float32"))
        with contextlib.closing(sources):
            if not (wanted := set(others) - without):
                dense = []
            elif self.key and in_crew():
                folder = Folder(self._key_of("shrunk", others), others)
                dense = sources.in_crew(others, wanted, folder, self.on_device or Cache(0))
            else:
                dense = [
                    sources.alone(others, wanted, partial(self._shared, "shrunk", others, original.device))
                ]
            yield dense + sources.of_experts(stacked if experts else [])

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
                found = list(token_weights(original.copy(), layers, batches, seed, self.unscored, self.key))
            yield from found

        sizes = [batch["input_ids"].numel() for batch in batches]
        found = self._shared(f"tokens{seed}", layers, original.device, gather, 4 * sum(sizes) * len(layers))
        return {layer: list(weights.split(sizes)) for group, weights in found for layer in group}

    def sensitivities(self, original: Original, layers: Sequence[Layer], seed: int) -> dict[Layer, Tensor]:
        """The Fisher information of each layer's outputs."""

        def gather() -> Entries:
            # Each worker at the Hessians repeats their forward pass, so one goes ahead while the others do this.
            if self.key and is_first(self._key_of("shrunk", layers)):
                with self._sources(original, layers, None, experts=False, without=frozenset()):
                    pass
            begin_pass("sensitivities")
            with self.accurate_to("bfloat16"):
                found = list(
                    sensitivities(
                        original.copy(), layers, self.batches, seed, self.unscored, self.holds_out, self.key
                    )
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
                found = embedding_sensitivity(original.copy(), self.batches, seed, path, self.key)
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
        only: Sequence[Layer] | None = None,
    ) -> dict[Layer, Tensor]:
        """Some numbers for each layer that follow from its statistics, in host memory. They are shared as they are.

        `about` is JSON data that names everything else that they depend on, or None if that is not known.
        They may be wanted for `only` some layers, which are no stacked experts.
        """
        own, name = layers if only is None else only, f"derived{digest(about)}"

        def gather() -> Entries:
            if only is None:
                begin_pass("errors of the formats")
            found: dict[Layer, Tensor] = {}
            named = None if about is None else lambda layer: [name, layer.name]
            selection = layers, damping, only is None, {*layers} - {*own}
            for batch, values in self.worked_on(named, work_out, original, *selection):
                found.update(zip(batch, values, strict=True))
            yield [], torch.cat([found[layer] for layer in own]).cpu()
            yield [], torch.tensor([len(found[layer]) for layer in own], device="cpu")
            yield [layer for layer in own if layer in self.reach.unreached], torch.empty(0, device="cpu")

        (_, values), (_, counts), (unreached, _) = (
            gather() if about is None else self._shared(name, layers, torch.device("cpu"), gather, 0)
        )
        self.reach.unreached.update(unreached)
        return dict(zip(own, values.split(counts.tolist()), strict=True))

    def _key_of(self, name: str, layers: Sequence[Layer]) -> str:
        return f"{self.key}-{name}-{digest([_VERSION, *(layer.name for layer in layers)])}"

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
        key, cache = self._key_of(name, layers), self.on_device or Cache(0)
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
