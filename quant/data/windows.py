"""Cuts a text into the windows that are scored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.errors import InputError

# A prefix of a text is tokenized as the whole text is, except near the prefix's end.
_SPARE_TOKENS = 1024
_CHARS_PER_TOKEN = 8
# A tokenizer takes over a hundred bytes for each character, so a long text goes through it in pieces.
_PIECE, _SHARED = 1 << 21, 1 << 14


def cut_windows(
    tokenizer: Any, text: str, window: int, bos: str, max_tokens: int | None, label: str
) -> Tensor:
    """Returns token ids [windows, window]. The windows are whole, do not overlap, and start where the text does."""
    ids = _tokenize(tokenizer, text, max_tokens)
    start = tokenizer.bos_token_id
    if start is not None and ids[:2].tolist() == [
        start,
        start,
    ]:  # the text spells it out, and the tokenizer adds it
        ids = ids[1:]
    bos_in_every_window = bos == "window"
    if bos_in_every_window and start is None:
        raise InputError("eval.bos is `window`, but the model's tokenizer has no BOS token")
    if bos_in_every_window and ids[:1].tolist() == [start]:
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


def _tokenize(tokenizer: Any, text: str, max_tokens: int | None) -> np.ndarray:
    if max_tokens is not None:
        enough = max_tokens + _SPARE_TOKENS
        if len(prefix := text[: enough * _CHARS_PER_TOKEN]) < len(text):
            ids = _tokenize(tokenizer, prefix, None)
            if len(ids) >= enough:
                return ids
    if len(text) > _PIECE and tokenizer.is_fast and (joined := _in_pieces(tokenizer, text)) is not None:
        return joined
    return np.array(tokenizer(text, verbose=False)["input_ids"], dtype=np.int64)


def _in_pieces(tokenizer: Any, text: str) -> np.ndarray | None:
    """Joins overlapping pieces in the middle of what they share, or gives None if their tokens differ there."""
    parts, expected = [], None
    for start in range(0, len(text) - _SHARED, _PIECE - _SHARED):
        found = tokenizer(text[start : start + _PIECE], return_offsets_mapping=True, verbose=False)
        ids, places = np.array(found["input_ids"]), np.array([at for at, _ in found["offset_mapping"]])
        head, tail = (
            np.flatnonzero((places >= shared + _SHARED // 4) & (places < shared + _SHARED * 3 // 4))
            for shared in (0, _PIECE - _SHARED)
        )
        if expected is not None and not (len(head) and np.array_equal(ids[head], expected)):
            return None
        last = start + _PIECE >= len(text)
        if not last and not len(tail):
            return None
        parts.append(ids[0 if expected is None else head[0] : None if last else tail[0]])
        expected = ids[tail]
    return np.concatenate(parts)
