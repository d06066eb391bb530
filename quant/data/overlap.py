"""Finds what calibration data shares with the data that is scored."""

import io
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from quant.data.chats import Chat
from quant.data.corpus import ChatData, Data, MixedData, SpeechData, TextData
from quant.data.tables import blocks
from quant.data.words import words

OVERLAP_WORDS = 50
_PIECE = 1 << 18
_BASE = 0x9E3779B97F4A7C15
Row = TypeVar("Row", bound=str | Chat)


def overlap(scored: Data, other: Data) -> str | None:
    """Describes a recording, a conversation or a run of 50 words that both hold. Case and spacing are ignored."""
    if isinstance(scored, SpeechData) and isinstance(other, SpeechData):
        recordings = {clip.audio for clip in scored.clips}
        return next((f"the recording {clip.name}" for clip in other.clips if clip.audio in recordings), None)
    if isinstance(scored, SpeechData | MixedData) or isinstance(other, SpeechData | MixedData):
        return None
    size, roles = OVERLAP_WORDS, ["user", "assistant"]
    if isinstance(scored, ChatData) and isinstance(other, ChatData):
        seen, roles = set(map(_dialogue, scored.chats)), ["assistant"]  # prompts often share a long preamble
        if chat := next((chat for chat in other.chats if _dialogue(chat) in seen), None):
            return f"the conversation {chat.said_by('user', 'assistant')[:60]!r}..."
    short, long = sorted((_text(data, roles) for data in (scored, other)), key=len)
    if isinstance(scored, TextData) and isinstance(other, TextData):
        size = min(len(list(islice(chain.from_iterable(_words(text)), size))) for text in (short, long))
    index = _index(short, size)
    for found, hashes in _runs(long, size):
        if len(hits := np.flatnonzero(_among(hashes, index))):
            return f"the passage {' '.join(found[hits[0] : hits[0] + 10])!r}..."
    return None


def without_overlap(rows: Sequence[Row], scored: TextData | ChatData) -> list[Row]:
    """The rows that repeat nothing of the scored data."""
    texts = [row.said_by("assistant") if isinstance(row, Chat) else str(row) for row in rows]
    index = _index("\n\n".join(texts), OVERLAP_WORDS)
    hits = [hashes[_among(hashes, index)] for _, hashes in _runs(_text(scored, ["assistant"]), OVERLAP_WORDS)]
    shared = np.unique(np.concatenate([index[:0], *hits]))
    seen = set(map(_dialogue, scored.chats)) if isinstance(scored, ChatData) else set()
    return [
        row
        for row, text in zip(rows, texts, strict=True)
        if not (isinstance(row, Chat) and _dialogue(row) in seen)
        and not (len(shared) and _among(_index(text, OVERLAP_WORDS), shared).any())
    ]


def _text(data: TextData | ChatData, roles: Sequence[str]) -> str:
    if isinstance(data, TextData):
        return data.text
    return "\n\n".join(chat.said_by(*roles) for chat in data.chats)


def _folded(text: str) -> list[str]:
    return words(unicodedata.normalize("NFKC", text).casefold())


def _dialogue(chat: Chat) -> int:
    return hash(tuple(_folded(chat.said_by("user", "assistant", "tool"))))


def _words(text: str) -> Iterator[list[str]]:
    """The words of one piece after another, so that they never all exist at once."""
    carried = ""
    for start in range(0, len(text), _PIECE):
        *whole, carried = blocks(io.StringIO(carried + text[start : start + _PIECE], newline="\n"), 1 << 12)
        yield _folded("".join(whole))
    yield _folded(carried)


def _runs(text: str, size: int) -> Iterator[tuple[list[str], np.ndarray]]:
    """For each piece, its words and a 64-bit hash of the run of `size` words that starts at each."""
    found: list[str] = []
    for more in _words(text):
        found = found[max(0, len(found) - size + 1) :] + more
        if size and (count := len(found) - size + 1) > 0:
            each = np.fromiter(map(hash, found), np.int64, len(found)).view(np.uint64)
            hashes = np.zeros(count, np.uint64)
            for offset in range(size):
                hashes *= np.uint64(_BASE)
                hashes += each[offset : offset + count]
            yield found, hashes


def _index(text: str, size: int) -> np.ndarray:
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *(hashes for _, hashes in _runs(text, size))]))


def _among(hashes: np.ndarray, index: np.ndarray) -> np.ndarray:
    if not len(index):
        return np.zeros(len(hashes), bool)
    return index[np.searchsorted(index, hashes) % len(index)] == hashes
