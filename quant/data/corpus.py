"""Text, chats and speech once they are loaded. Each is identified by a hash of its content."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from quant.config import Kind
from quant.data.chats import Chat
from quant.data.mixed import IDENTITY, TEST_TOKENS, Amount, Part

RACE_WINDOW = 128  # the tokens of a window in a search without a goal


@dataclass(frozen=True)
class TextData:
    """One long text."""

    kind: ClassVar[Kind] = "text"
    text: str = field(repr=False)
    cut_short: bool = False
    """Whether `text` is only the start, since no more is scored."""
    whole_hash: bytes | None = field(default=None, repr=False)
    """The SHA-256 of the whole text. If it is given, the text is identified by that and not by its start."""

    @cached_property
    def fingerprint(self) -> str:
        if self.whole_hash:
            return hashlib.sha256(self.whole_hash).hexdigest()[:16]
        return _hash([self.text.encode()])


@dataclass(frozen=True)
class ChatData:
    """Conversations, which a model sees through its own chat template."""

    kind: ClassVar[Kind] = "text"
    chats: tuple[Chat, ...] = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        return _hash([b"chats", *(chat.encoded.encode() for chat in self.chats)])


@dataclass(frozen=True)
class MixedData:
    """Text of many kinds that each model writes for itself, alone or half and half with the user's `own`."""

    kind: ClassVar[Kind] = "text"
    split: Literal["test", "validation"]
    own: TextData | ChatData | None = None
    race_windows: int = 32
    race_length: int | None = None
    """The most windows that a search asks for, and their tokens if it takes less than a whole window."""
    written: dict[str, np.ndarray] | None = field(default=None, repr=False, compare=False)
    """The tokens that a run keeps with its results, by `text_key`. With None, a session writes them for itself."""

    @cached_property
    def fingerprint(self) -> str:
        """It leaves out the model and the seed, which `fingerprint_for` adds."""
        return _hash(
            part.encode() for part in (IDENTITY, self.split, self.own.fingerprint if self.own else "")
        )

    def tested(self, max_tokens: int | None, window: int) -> Amount:
        """What the model writes to be scored on."""
        return self._share(
            "test" if self.split == "test" else "validation", max_tokens or TEST_TOKENS, window
        )

    def calibrated(self, windows: int, window: int) -> Amount:
        """What it writes to be calibrated on."""
        return self._share("calibration", windows * window, window)

    def raced(self, window: int) -> Amount:
        """What it writes for a search."""
        window = min(window, self.race_length or window)
        return self._share("validation", self.race_windows * window, window)

    def _share(self, part: Part, tokens: int, window: int) -> Amount:
        return Amount(part, tokens if self.own is None else tokens // 2, window)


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


Data = TextData | ChatData | MixedData | SpeechData
ChooseClips = Callable[[Sequence[str]], Sequence[int]]
"""Takes the transcripts of all the clips in a dataset, and returns the indices of those to read."""


def given(data: Data | None) -> TextData | ChatData | SpeechData | None:
    """The part of some data that no model writes."""
    return data.own if isinstance(data, MixedData) else data


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def evenly_spaced(available: int, wanted: int) -> list[int]:
    """Picks up to `wanted` evenly spaced indices, from the first that is available to the last."""
    count = min(available, wanted)
    return [index * (available - 1) // max(count - 1, 1) for index in range(count)]
