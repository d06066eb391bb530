"""What `auto` asks its finalists and the usual choice, and what it says of their replies."""

from collections.abc import Sequence

from orchestrator.query.answers import AGREEING, SHARES, answer_faults, share_text
from orchestrator.store.reader import Row
from orchestrator.text import printable

_ASKED = {"low": (12, 32), "medium": (32, 128)}
"""The prompts, and the tokens of a reply. Higher efforts take `_MOST`."""
_MOST = 64, 256
_SOURCES = {
    "chats": "prompts from the test chats",
    "requests": "built-in prompts that calibration never sees",
    "questions": "built-in questions, which it continues as plain text since it has no chat template",
}
_QUOTED = 200


def answer_settings(effort_name: str, prompts: int | None) -> dict[str, int]:
    """The keys of the spec's `eval`. None takes the effort's number of prompts, and 0 asks nothing."""
    usual, tokens = _ASKED.get(effort_name, _MOST)
    return {} if prompts == 0 else {"answers": prompts or usual, "answer_tokens": tokens}


def replies_table(shown: Sequence[tuple[str, Row]]) -> tuple[list[str], list[list[str]]] | None:
    """The headings and the cells, with a column for each role whose row has replies."""
    if not (shown := [(role, row) for role, row in shown if row.get("answer_counts")]):
        return None
    counts = [row["answer_counts"] for _, row in shown]
    cells = [["Identical replies", "", *(f"{each['identical']} of {each['prompts']}" for each in counts)]]
    cells += [[name, "", *(share_text(row, column) for _, row in shown)] for column, name in SHARES.items()]
    headings = ["against the original", "", *(role for role, _ in shown)]
    return headings, [[name.lower(), *rest] for name, *rest in cells if any(rest)]


def replies_sentences(pick: Row, usual: Row | None, usual_name: str | None) -> list[str]:
    """What the table means, the pick's worst change, and a warning for each fault."""
    if not (counts := pick.get("answer_counts")):
        return []
    cut = counts["original_cut"]
    found = [
        f"It replied greedily, in up to {counts['token_limit']} tokens, to {counts['prompts']} "
        f"{_SOURCES[counts['source']]}. {AGREEING} Brackets hold 95% intervals."
        + f" The original itself runs past that limit on {cut}, which cannot show whether it stops."
        * bool(cut)
    ]
    # The card is made to be published, and a user's chats are not.
    if counts["source"] != "chats" and counts["agreeing"] < counts["prompts"]:
        prompt, original, reply = (
            _quoted(pick["changed_replies"][0][k]) for k in ("prompt", "original", "reply")
        )
        found.append(f"Asked {prompt}, the original says {original} and it says {reply}.")
    if counts["identical"] < counts["prompts"]:
        found.append("The HTML report shows the changed replies side by side.")
    found += [f"Warning: it {fault}." for fault in answer_faults(pick)]
    if usual and usual is not pick and usual.get("answer_counts"):
        if pick["answer_agreement_interval"][1] < usual["answer_agreement_interval"][0]:
            found.append(f"Warning: fewer of its replies agree than of those of {usual_name}.")
        found += [f"{usual_name} {fault}." for fault in answer_faults(usual)]
    return found


def _quoted(text: str) -> str:
    text = printable(" ".join(text.split()))
    return f'"{text}"' if len(text) <= _QUOTED else f'"{text[:_QUOTED]}…"'
