"""What a row's replies show: its shares in words, and when they are a reason to warn."""

import math

from orchestrator.store.reader import Row

SHARES = {
    "answer_agreement": "Replies that agree",
    "answer_loops": "Replies that loop or never stop",
    "tool_call_agreement": "Tool calls that agree",
}
AGREEING = (
    "A reply agrees if the original finds each of its tokens at least half as likely as its own first choice, and "
    "it has no new loop and no other tool call."
)
_SIGNIFICANCE = 0.05
_FEWEST_ENDLESS, _SHARE_ENDLESS = 2, 0.05
_LEAST_CALLS, _LEAST_AGREEMENT = 0.9, 0.25


def share_text(row: Row, column: str) -> str:
    """A share with its 95% interval, or nothing if the row lacks it.

    >>> share_text({"answer_loops": 0.25, "answer_loops_interval": [0.102, 0.495]}, "answer_loops")
    '25% (10–50%)'
    """
    if row.get(column) is None:
        return ""
    low, high = row[f"{column}_interval"]
    return f"{row[column]:.0%} ({100 * low:.0f}–{high:.0%})"


def answer_facts(row: Row) -> list[tuple[str, str]]:
    """The name and the text of each share that the row has."""
    return [(name, text) for column, name in SHARES.items() if (text := share_text(row, column))]


def answer_faults(row: Row) -> list[str]:
    """Says what is wrong with the row's replies, beyond what chance explains. Each phrase starts with a verb."""
    if not (counts := row.get("answer_counts")):
        return []
    found, prompts = [], counts["prompts"]
    # A model that loops by itself starts and stops doing so at the least change, so this is a sign test.
    changed = counts["looping"] + counts["mended"]
    if sum(math.comb(changed, n) for n in range(counts["mended"] + 1)) / 2**changed < _SIGNIFICANCE:
        found.append(f"loops on {counts['looping']} of {prompts} prompts on which the original does not")
    if counts["endless"] >= max(_FEWEST_ENDLESS, _SHARE_ENDLESS * prompts):
        found.append(f"never stops on {counts['endless']} of {prompts} prompts on which the original does")
    if counts["calls"] and row["tool_call_agreement_interval"][1] < _LEAST_CALLS:
        missed = counts["calls"] - counts["same_calls"]
        found.append(f"breaks, changes or leaves out {missed} of the original's {counts['calls']} tool calls")
    if not found and row["answer_agreement_interval"][1] < _LEAST_AGREEMENT:
        found.append(f"agrees with the original in only {counts['agreeing']} of {prompts} replies")
    return found


def answer_warnings(row: Row) -> list[str]:
    """The faults as sentences."""
    return [f"It {fault}." for fault in answer_faults(row)]
