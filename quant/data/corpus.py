"""Text and speech once they are loaded. Each is identified by a hash of its content."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from quant.config import Kind

OVERLAP_WORDS = 50


@dataclass(frozen=True)
class TextData:
    """One long text."""

    kind: ClassVar[Kind] = "text"
    text: str = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        return _hash([self.text.encode()])


class Clip(NamedTuple):
    """One recording, still in its file's encoding, with its transcript."""

    name: str
    audio: bytes
    transcript: str


@dataclass(frozen=True)
class SpeechData:
    """Recordings with their transcripts."""

    kind: ClassVar[Kind] = "speech"
    clips: tuple[Clip, ...] = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        return _hash(part for clip in self.clips for part in (clip.audio, clip.transcript.encode()))


Data = TextData | SpeechData
ChooseClips = Callable[[int], Sequence[int]]
"""Takes the number of clips in a dataset, and returns the indices of those to read."""


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def evenly_spaced(available: int, wanted: int) -> list[int]:
    """Picks up to `wanted` evenly spaced indices, from the first that is available to the last."""
    count = min(available, wanted)
    return [index * (available - 1) // max(count - 1, 1) for index in range(count)]


def overlap(scored: Data, other: Data) -> str | None:
    """Describes a recording or a run of 50 words that both hold, if any. Case and spacing are ignored."""
    if isinstance(scored, SpeechData) and isinstance(other, SpeechData):
        recordings = {clip.audio for clip in scored.clips}
        return next((f"the recording {clip.name}" for clip in other.clips if clip.audio in recordings), None)
    if not (isinstance(scored, TextData) and isinstance(other, TextData)):
        return None
    short, long = sorted((data.text.lower().split() for data in (scored, other)), key=len)
    size = min(OVERLAP_WORDS, len(short))
    starts: dict[tuple[str, ...], list[int]] = {}
    anchor = min(8, size)  # whole runs are compared only where their first words agree
    for start in range(len(short) - size + 1):
        starts.setdefault(tuple(short[start : start + anchor]), []).append(start)
    for at in range(len(long) - size + 1):
        for start in starts.get(tuple(long[at : at + anchor]), ()):
            if short[start : start + size] == long[at : at + size]:
                return f"the passage {' '.join(long[at : at + 10])!r}..."
    return None
