"""The `mixed` preset: which documents a model is asked to write. Writing them is a worker's job."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from quant.config.trial import digest
from quant.data.prompts import CALIBRATED, SYSTEM_MESSAGES, UNSEEN, Prompts

MIXED = "mixed"
OWN = "own"  # the kind of the user's data in a blend
# Raise it whenever the same model, prompts and seed would give another text.
VERSION = 1
IDENTITY = digest([VERSION, CALIBRATED, UNSEEN, SYSTEM_MESSAGES])

Part = Literal["calibration", "validation", "test"]
TEST_TOKENS = 32768  # without `eval.max_tokens`
_DOCUMENTS, _SHORTEST, _LONGEST = 64, 128, 1024
_OWN_PROMPTS = {"test": slice(0, 1), "validation": slice(1, 2), "calibration": slice(2, None)}


class Start(NamedTuple):
    """How one document begins."""

    kind: str
    text: str
    system: str | None
    """The system message before a request. An opening has none."""


@dataclass(frozen=True)
class Amount:
    """So many tokens of one part, in documents that are no longer than a window."""

    part: Part
    tokens: int
    window: int

    @property
    def length(self) -> int:
        """The tokens of each document. A little text is more varied in short ones."""
        return min(self.window, max(_SHORTEST, min(_LONGEST, self.tokens // _DOCUMENTS)))

    @property
    def count(self) -> int:
        return max(1, self.tokens // self.length)


def starts(part: Part, count: int) -> list[Start]:
    """The kinds take turns, and so do requests and openings. No two parts share a prompt."""
    kinds = CALIBRATED if part == "calibration" else CALIBRATED | UNSEEN
    names, found = list(kinds), []
    for number in range(count):
        turn, place = divmod(number, len(names))
        choices = _in_turn(kinds[names[place]], _OWN_PROMPTS[part], requests_first=place % 2 == 0)
        text, asks = choices[turn % len(choices)]
        found.append(
            Start(names[place], text, SYSTEM_MESSAGES[number % len(SYSTEM_MESSAGES)] if asks else None)
        )
    return found


def _in_turn(prompts: Prompts, own: slice, requests_first: bool) -> list[tuple[str, bool]]:
    """Each prompt and whether it is a request, with the two lists spread evenly among each other."""
    placed = [
        ((place + 0.5) / len(texts), asks != requests_first, text, asks)
        for texts, asks in ((prompts.requests[own], True), (prompts.openings[own], False))
        for place, text in enumerate(texts)
    ]
    return [(text, asks) for _, _, text, asks in sorted(placed)]
