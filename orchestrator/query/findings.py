"""What is wrong with one run by itself, whatever it is compared with."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.methods import BASE
from orchestrator.query.labels import full_name
from orchestrator.store.reader import Row
from orchestrator.text import printable


@dataclass(frozen=True)
class Finding:
    text: str
    trial_key: str = ""
    """This is empty if the finding is about the whole run."""


def texts(findings: Iterable[Finding]) -> list[str]:
    """What the findings say. Several trials can share one sentence, which is then said once."""
    return list(dict.fromkeys(finding.text for finding in findings))


def works(row: Row) -> bool:
    """Whether the row has scores that others can be held to."""
    scores = [row[column] for column in ("perplexity", "wer") if row[column] is not None]
    return row["status"] == "ok" and all(map(math.isfinite, scores))


def fate(row: Row) -> str:
    """Says why a row does not work: `collapsed (the output is not finite)`."""
    if row["status"] == "ok":
        return "not finite"
    cause = printable(" ".join((row["error"] or "").split())[:300])
    return f"{row['status']} ({cause})" if cause else row["status"]


def working_bases(rows: Iterable[Row]) -> dict[tuple[str, str], Row]:
    """A run's working `base` rows, by model and dataset."""
    return {(row["model"], row["dataset"]): row for row in rows if row["method"] == BASE and works(row)}


def unhealthy_bases(rows: Iterable[Row]) -> list[Finding]:
    """Finds each `base` that does not work. Where a spec excludes `base`, any working trial stands in for it."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["dataset"]].append(row)
    found = []
    for _, group in sorted(groups.items()):
        witnesses = [row for row in group if row["method"] == BASE] or group
        if not any(map(works, witnesses)):
            row = witnesses[0]
            found.append(Finding(f"{full_name(row)} is not healthy: {fate(row)}", row["trial_key"]))
    return found


def nothing_quantized(rows: Sequence[Row]) -> list[Finding]:
    """Finds that every quantized trial failed, collapsed or was left out."""
    quantized = [row for row in rows if row["method"] != BASE]
    if not quantized or any(map(works, quantized)):
        return []
    return [
        Finding(f"no quantized trial works; for example, {full_name(quantized[0])}: {fate(quantized[0])}")
    ]
