"""Cuts a text into the windows that are scored."""

from typing import Any

import torch
from torch import Tensor

from quant.errors import InputError

# A prefix of a text is tokenized as the whole text is, except near the prefix's end.
_SPARE_TOKENS = 1024
_CHARS_PER_TOKEN = 8


def cut_windows(
    tokenizer: Any, text: str, window: int, bos: str, max_tokens: int | None, label: str
) -> Tensor:
    """Returns token ids [windows, window]. The windows are whole, do not overlap, and start where the text does."""
    ids = _tokenize(tokenizer, text, max_tokens)
    start = tokenizer.bos_token_id
    if start is not None and ids[:2] == [start, start]:  # the text spells it out, and the tokenizer adds it
        ids = ids[1:]
    bos_in_every_window = bos == "window"
    if bos_in_every_window and start is None:
        raise InputError("eval.bos is `window`, but the model's tokenizer has no BOS token")
    if bos_in_every_window and ids[:1] == [start]:
        ids = ids[1:]
    body = window - bos_in_every_window
    count = len(ids) // body
    if not count:
        raise InputError(
            f"{label} has {len(ids)} tokens, less than one window of {window}; lower eval.window"
        )
    count = min(count, (max_tokens or count * window) // window)
    windows = torch.tensor(ids[: count * body]).view(count, body)
    return torch.nn.functional.pad(windows, (1, 0), value=start) if bos_in_every_window else windows


def _tokenize(tokenizer: Any, text: str, max_tokens: int | None) -> list[int]:
    if max_tokens is not None:
        enough = max_tokens + _SPARE_TOKENS
        if len(prefix := text[: enough * _CHARS_PER_TOKEN]) < len(text):
            ids = tokenizer(prefix, verbose=False)["input_ids"]
            if len(ids) >= enough:
                return ids
    return tokenizer(text, verbose=False)["input_ids"]
