"""The page's section on replies: each trial's shares, and its changed replies beside the original's."""

import re
import string
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from orchestrator.methods import BASE
from orchestrator.query.answers import AGREEING, SHARES, answer_warnings, share_text
from orchestrator.store.reader import Row

_TRIALS_WITH_REPLIES = 12  # each may add 100 kB to the page
_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def replies_section(rows: Sequence[Row], picked: Sequence[Row]) -> dict[str, Any] | None:
    """What `replies.html.j2` shows, or None if no row has replies. The picks come first, and then the faulty."""
    measured = [row for row in rows if row.get("answer_counts") and row["method"] != BASE]
    if not measured:
        return None
    picks = {row["trial_key"] for row in picked}
    measured.sort(key=lambda row: (row["trial_key"] not in picks, not answer_warnings(row)))
    columns = [column for column in SHARES if any(row[column] is not None for row in measured)]
    changed = [row for row in measured if row["changed_replies"]]
    return {
        "definition": AGREEING,
        "headings": [SHARES[column] for column in columns],
        "lines": [(row, [share_text(row, c) for c in columns], answer_warnings(row)) for row in measured],
        "trials": [(row, list(map(_pair, row["changed_replies"]))) for row in changed[:_TRIALS_WITH_REPLIES]],
        "left_out": len(changed[_TRIALS_WITH_REPLIES:]),
    }


def _pair(changed: Row) -> dict[str, str]:
    """Splits both replies at the word where they part."""
    prompt, original, reply = (_visible(changed[key]) for key in ("prompt", "original", "reply"))
    same = takewhile(lambda both: both[0] == both[1], zip(original, reply, strict=False))
    shared = "".join(character for character, _ in same).rstrip(string.ascii_letters + string.digits)
    return {
        "verdict": changed["verdict"],
        "prompt": prompt,
        "shared": shared,
        "original": original[len(shared) :],
        "reply": reply[len(shared) :],
    }


def _visible(text: str) -> str:
    """Spells out control characters, and those that would turn the text around them."""
    return _HIDDEN.sub(lambda found: repr(found[0])[1:-1], text)
