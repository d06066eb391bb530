"""Holds a run's rows to the absolute limits in its spec's `gates`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.methods import BASE
from orchestrator.query.answers import SHARES
from orchestrator.query.findings import Finding, fate, working_bases, works
from orchestrator.query.labels import full_name, number
from orchestrator.query.quality import task_name
from orchestrator.spec.gates import split_gate
from orchestrator.spec.selector import Selector
from orchestrator.store.reader import Row
from orchestrator.text import printable
from quant.config import MethodConfig

# Each limit's column, its name for people, and the kind of model that has it.
_FIGURES = {
    "max_kl": ("kl_divergence", "KL", "text"),
    "max_kl_p99": ("kl_p99", "99th percentile of KL", "text"),
    "max_perplexity": ("perplexity", "perplexity", "text"),
    "max_perplexity_increase": ("perplexity", "perplexity increase", "text"),
    "max_wer": ("wer", "WER", "speech"),
    "max_file_size_mb": ("file_size_mb", "file size in MB", None),
    "min_task_scores": ("task_scores", "", "text"),
    "max_task_scores": ("task_scores", "", "text"),
    "min_answer_agreement": ("answer_agreement", "share of replies that agree", "text"),
    "max_answer_loops": ("answer_loops", "share of replies that loop or never stop", "text"),
    "min_tool_call_agreement": ("tool_call_agreement", "share of tool calls that agree", "text"),
}
_AGAINST_BASE = (
    *("max_kl", "max_kl_p99", "max_perplexity_increase"),
    *("min_answer_agreement", "max_answer_loops", "min_tool_call_agreement"),
)


class _Reading(NamedTuple):
    name: str
    value: float | None
    bound: float
    note: str = ""


@dataclass
class GateResults:
    broken: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    """Limits that apply to no trial, or whose figure a trial lacks."""
    passed: int = 0
    """How many figures were within their limits."""
    held: set[str] = field(default_factory=set)
    """The keys of the trials whose quality has a limit."""


def check_gates(gates: Sequence[dict[str, Any]], rows: Sequence[Row]) -> GateResults:
    """Checks each limit on the rows that its gate matches. The rows need their `settings`."""
    results, bases = GateResults(), working_bases(rows)
    trials = [(row, json.loads(row["settings"])) for row in rows if gates and row["status"] != "pruned"]
    for index, gate in enumerate(gates):
        fields, limits = split_gate(gate)
        matched = [(row, trial["model"]["kind"]) for row, trial in trials if _matches(fields, row, trial)]
        place = f"gates[{index}]"
        results.broken += [
            Finding(f"{full_name(row)}: {fate(row)}, so it cannot pass {place}", row["trial_key"])
            for row, kind in matched
            if not works(row) and any(_FIGURES[limit][2] in (None, kind) for limit in limits)
        ]
        for limit, bound in limits.items():
            subjects = [row for row, kind in matched if _FIGURES[limit][2] in (None, kind)]
            if not subjects:
                wanted = ", ".join(f"{key} {' or '.join(map(str, values))}" for key, values in fields.items())
                text = f"{place}.{limit} matches no trial that has this figure" + (wanted and f" ({wanted})")
                results.unchecked.append(Finding(printable(text)))
            for row in filter(works, subjects):
                for reading in _readings(row, bases.get((row["model"], row["dataset"])), limit, bound):
                    _hold(results, row, reading, limit, place)
    return results


def _matches(fields: dict[str, Any], row: Row, trial: dict[str, Any]) -> bool:
    if row["method"] == BASE and BASE not in fields.get("method", ()):
        return False
    method = MethodConfig.model_construct(**trial["method"])  # unchecked, since its plug-in may be gone
    return Selector(fields).matches(row["model"], row["dataset"], method)


def _readings(row: Row, base: Row | None, limit: str, bound: Any) -> Iterator[_Reading]:
    column, name, _ = _FIGURES[limit]
    if column == "task_scores":
        for wanted, value in bound.items():
            score = next((s for s in row[column] or () if wanted in (s["task"], task_name(s))), None)
            if score is None:
                yield _Reading(f"score for {wanted}", None, value)
            else:
                error = f"standard error {number(score['stderr'], 2)}" if score["stderr"] else ""
                yield _Reading(task_name(score), score["value"], value, error)
    elif limit == "max_perplexity_increase":
        yield _Reading(name, row[column] / base[column] - 1 if base else None, bound)
    elif column in SHARES and row[column] is not None:
        low, high = row[f"{column}_interval"]
        yield _Reading(name, row[column], bound, f"95% interval {low:.2f} to {high:.2f}")
    elif limit == "max_kl" and bound < (row["kl_noise"] or 0):
        yield _Reading(name, row[column], bound, f"the limit is below kl_noise {number(row['kl_noise'], 2)}")
    else:
        yield _Reading(name, row[column], bound)


def _hold(results: GateResults, row: Row, reading: _Reading, limit: str, place: str) -> None:
    name, value, bound, note = reading
    trial, key, floor = full_name(row), row["trial_key"], limit.startswith("min")
    if value is None:
        results.unchecked.append(Finding(printable(f"{trial}: it has no {name} for {place}.{limit}"), key))
        return
    if limit != "max_file_size_mb" and not (row["method"] == BASE and limit in _AGAINST_BASE):
        results.held.add(key)
    if (value >= bound if floor else value <= bound) or math.isclose(value, bound):
        results.passed += 1
        return
    text = f"{trial}: {name} {number(value, 5)} is {'below' if floor else 'above'} {bound:g} ({place}.{limit}"
    results.broken.append(Finding(printable(f"{text}; {note})" if note else f"{text})"), key))
