"""Draws text from a model, for many documents in step."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant.models.head import float32_logits
from quant.models.streaming import device_of

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # also the names of its argument


class Draft(NamedTuple):
    """One document to write."""

    prompt: Sequence[int]
    seed: int
    sequel: Sequence[int] = ()
    """What follows whenever the model ends its text."""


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
) -> list[list[int]]:
    """Documents of `length` tokens, drawn at a temperature of 1 from the first `vocabulary` tokens.

    Prompts are fed a token at a time beside what the other documents have drawn, so no batch needs padding.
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
    done = 0
    with float32_logits(model):
        for place in range(min(map(len, documents)), length):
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
    return [document[:length] for document in documents]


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
