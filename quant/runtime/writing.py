"""Has a loaded model write documents of the `mixed` text."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from quant.config import LayerSelection, MethodConfig
from quant.config.trial import Trial, digest
from quant.crew import shared
from quant.data.conversations import ChatEncoder
from quant.data.mixed import Amount, Start, starts
from quant.errors import InputError
from quant.methods.woq import Woq
from quant.models.blocks import block_heads
from quant.models.original import Original
from quant.models.sampling import Draft, end_tokens, sample
from quant.models.streaming import is_streamed
from quant.products import accurate_to
from quant.progress import advance, phase
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.pipeline import quantize_layers

_CPU_CACHE_BYTES = 4.8e9  # of keys and values
_MOST_DOCUMENTS = 256
_PROMPT_SHARE = 3 / 4  # of a document, at most


def write_documents(loaded: LoadedModel, trial: Trial, amounts: Sequence[Amount]) -> list[np.ndarray]:
    """The tokens [documents, length] of each amount. Documents of one length share their batches."""
    tokenizer = loaded.preprocessor
    model, bits = _writer(loaded, trial.layers)
    prompter = _Prompter(tokenizer, trial.eval.bos)
    drafts: dict[int, list[Draft]] = {}
    for amount in amounts:
        drafts.setdefault(amount.length, []).extend(
            prompter.draft(start, amount.length, int(digest([trial.seed, amount.part, number])[:15], 16))
            for number, start in enumerate(starts(amount.part, amount.count))
        )
    room = batch_tokens(loaded, model, loaded.on_device.unused)
    most, on_cpu = _MOST_DOCUMENTS, loaded.device.type == "cpu"
    # Two workers can then share it. On a GPU, half a batch takes nearly as long.
    if on_cpu and len(drafts) == 1:
        most = min(most, -(-sum(map(len, drafts.values())) // 2))
    batches = [
        (length, batch)
        for length in sorted(drafts, reverse=True)
        for batch in _even_batches(drafts[length], min(most, room / length))
    ]
    ends = end_tokens(model, tokenizer)
    vocabulary = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    before = [*itertools.accumulate((length for length, _ in batches), initial=0)]

    def name(number: int) -> str:
        return digest(["write", repr(loaded.key), bits, batches[number]])

    def write(number: int) -> list[list[int]]:
        (length, batch), steps = batches[number], itertools.count(before[number] + 1)
        marked = name(number) if on_cpu else None  # a GPU's keys and values take longer to copy than to make
        return sample(
            model, batch, length, ends, vocabulary, lambda: advance(next(steps), before[-1]), marked
        )

    written: dict[int, list[list[int]]] = {length: [] for length in drafts}
    with phase("write"), accurate_to("bfloat16"):
        found = shared(name, range(len(batches)), write)
        for (length, _), documents in zip(batches, found, strict=True):
            written[length] += documents
    return [np.array([written[each.length].pop(0) for _ in range(each.count)], np.int64) for each in amounts]


def _writer(loaded: LoadedModel, selection: LayerSelection) -> tuple[Any, int | None]:
    """The model itself or, if it would be uploaded for every token, a plainly rounded copy that fits, and its bits."""
    original = loaded.original
    model, bits = original.alone(), writer_bits(original)
    if not is_streamed(model) or loaded.device.type == "cpu" or bits is None:
        return model, None
    del model
    method = Woq(MethodConfig(method="woq", bits=bits, group_size=64), loaded.device, loaded.dtype)
    layers = method.select(original.model, selection)
    with phase("quantize"):
        rounded = quantize_layers(original, layers, method)
    return rounded.model(original), bits


def writer_bits(original: Original) -> int | None:
    """`Footprint.writer_bits` for a model that is streamed."""
    return None if original.resident else original.footprint.writer_bits(original.trial_bytes)


def batch_tokens(loaded: LoadedModel, model: Any, more_bytes: float = 0) -> float:
    """How many tokens' keys and values fit beside a copy of the model."""
    on_cpu = loaded.device.type == "cpu"
    room = _CPU_CACHE_BYTES if on_cpu else (loaded.original.free_bytes(model) + more_bytes) / 2
    return room / token_bytes(model.config, loaded.dtype.itemsize)


def token_bytes(config: Any, itemsize: int) -> int:
    """What the keys and values of one token take, if every block keeps them."""
    return itemsize * sum(each.kv_heads * (each.head_size + each.value_size) for each in block_heads(config))


def question_ids(tokenizer: Any, request: str) -> list[int]:
    """A request to a model that has no chat template."""
    return _text_ids(tokenizer, f"Question: {request}\nAnswer:")


def _text_ids(tokenizer: Any, text: str) -> list[int]:
    ids = tokenizer(text)["input_ids"]
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def _even_batches(drafts: list[Draft], fitting: float) -> list[list[Draft]]:
    count = -(-len(drafts) // max(1, int(fitting)))
    return [drafts[len(drafts) * n // count : len(drafts) * (n + 1) // count] for n in range(count)]


class _Prompter:
    """Turns a document's start into tokens, through the chat template if it is a request and there is one."""

    def __init__(self, tokenizer: Any, bos: str) -> None:
        self._tokenizer, self._encoder = tokenizer, ChatEncoder(tokenizer, 0, bos, "all")

    def draft(self, start: Start, length: int, seed: int) -> Draft:
        ids = self._encoder.started(self._ids(start))
        if len(ids) > (most := max(1, int(_PROMPT_SHARE * length))):
            ids = ids[:1] + ids[len(ids) - most + 1 :]
        # A model that has ended its text is given the prompt again, and draws another.
        return Draft(ids, seed, ids)

    def _ids(self, start: Start) -> list[int]:
        if start.system is None:
            return _text_ids(self._tokenizer, start.text)
        if not self._tokenizer.chat_template:
            return question_ids(self._tokenizer, start.text)
        request = {"role": "user", "content": start.text}
        try:
            return self._encoder.prompt([{"role": "system", "content": start.system}, request])
        except InputError:  # some templates take no system message
            return self._encoder.prompt([request])
