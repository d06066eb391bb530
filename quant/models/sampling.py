"""Has a model write many texts in step: documents that are drawn, and greedy replies."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from quant.crew import last_mark, leave_mark
from quant.models.head import float32_logits
from quant.models.streaming import device_of

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # also the names of its argument
_MARKS = 4  # the parts of a batch, after each of which its state is kept


class Draft(NamedTuple):
    """One document to write."""

    prompt: Sequence[int]
    seed: int
    sequel: Sequence[int] = ()
    """What follows whenever the model ends its text."""


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    """The tokens by which a model ends its text."""
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}


@torch.inference_mode()
def greedy(
    model: Any, prompts: Sequence[Sequence[int]], limit: int, ends: Collection[int]
) -> list[list[int]]:
    """The likeliest token at each step, up to one of the `ends` or for `limit` tokens. It pads on the left."""
    from transformers import GenerationConfig

    width = max(map(len, prompts))
    ids, mask = (
        torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device="cpu").to(
            device_of(model)
        )
        for rows in (prompts, [[1] * len(prompt) for prompt in prompts])
    )
    config = GenerationConfig(
        do_sample=False,
        max_new_tokens=limit,
        eos_token_id=sorted(ends) or None,
        pad_token_id=0,
        use_cache=True,
    )
    # What is not set here would be taken from the model's own, such as a penalty that hides a loop.
    with float32_logits(model), patch.object(model, "generation_config", config):
        written = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
    rows = written[:, width:].tolist()
    return [row[: next((n + 1 for n, token in enumerate(row) if token in ends), limit)] for row in rows]


def drawn(logits: Tensor, at: Tensor) -> Tensor:
    """A token for each row of logits, by its probabilities and a number from 0 to 1."""
    cumulative = logits.softmax(dim=-1).cumsum_(dim=-1)
    found = torch.searchsorted(cumulative, at[:, None] * cumulative[:, -1:])
    return found[:, 0].clamp_(max=logits.shape[-1] - 1)


@torch.inference_mode()
def sample(
    model: Any,
    drafts: Sequence[Draft],
    length: int,
    ends: Collection[int],
    vocabulary: int,
    stepped: Callable[[], object] = lambda: None,
    name: str | None = None,
) -> list[list[int]]:
    """Documents of `length` tokens, drawn at a temperature of 1 from the first `vocabulary` tokens.

    Prompts are fed a token at a time beside what the other documents have drawn, so no batch needs padding.
    With a `name` for all of that, a crew keeps the state a few times, for a worker to go on from if this one dies.
    """
    device = device_of(model)
    chances = torch.stack(
        [
            torch.rand(length, generator=torch.Generator().manual_seed(each.seed), device="cpu")
            for each in drafts
        ]
    ).to(device)
    documents = [list(draft.prompt) for draft in drafts]
    state: dict[str, Any] = {}
    done, place, marks = 0, min(map(len, documents)), [length * n // _MARKS for n in range(1, _MARKS)]
    with float32_logits(model):
        while place < length:
            ids = torch.tensor([each[done:place] for each in documents], device="cpu").to(device)
            output = model(input_ids=ids, **state, use_cache=True)
            caches = {key: value for key, value in output.items() if key in CACHE_NAMES}
            for cache in () if state else caches.values():
                _reserve(cache, length)
            state, done = caches, place if caches else 0
            logits = output.logits[:, -1, :vocabulary].float()
            if not logits.amax(dim=-1).isfinite().all():
                raise FloatingPointError("the model's output is not finite while it writes the mixed text")
            tokens = drawn(logits, chances[:, place]).tolist()
            for document, draft, token in zip(documents, drafts, tokens, strict=True):
                if len(document) == place:
                    document += [token, *(draft.sequel if token in ends else ())]
            stepped()
            if name and (layers := _reserved_layers(state)):
                if found := last_mark([name, later] for later in marks if later > place):
                    place, documents = _resumed(layers, *found)
                    done = place
                elif place in marks:
                    kept = place, documents, [(layer.keys, layer.values) for layer in layers]
                    leave_mark(
                        [name, place], partial(tuple, kept), ([name, old] for old in marks if old < place)
                    )
            place += 1
    return [document[:length] for document in documents]


def _reserved_layers(state: dict[str, Any]) -> list[Any]:
    """A cache's layers, if they hold all of a model's state."""
    layers = [layer for cache in state.values() for layer in getattr(cache, "layers", [None])]
    return layers if all(hasattr(layer, "room") for layer in layers) else []


def _resumed(
    layers: list[Any], place: int, documents: list[list[int]], held: list[tuple[Tensor, Tensor]]
) -> tuple[int, list[list[int]]]:
    for layer, parts in zip(layers, held, strict=True):
        layer.keys = layer.keys[..., :0, :]
        layer.update(*parts)
    return place, documents


def _reserve(cache: Any, length: int) -> None:
    """Gives a cache's plain layers their whole room at once. Otherwise every step copies all that they hold."""
    from transformers.cache_utils import DynamicLayer

    class Reserved(DynamicLayer):
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            start = self.get_seq_length()
            stop = start + keys.shape[-2]
            for room, new in zip(self.room, (keys, values), strict=True):
                room[..., start:stop, :] = new
            self.keys, self.values = (room[..., :stop, :] for room in self.room)
            return self.keys, self.values

    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            held = layer.keys, layer.values
            layer.__class__, layer.keys = Reserved, layer.keys[..., :0, :]
            layer.room = [part.new_empty(*part.shape[:-2], length, part.shape[-1]) for part in held]
            layer.update(*held)
