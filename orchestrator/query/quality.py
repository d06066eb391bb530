"""How one trial's quality changed between two runs, also when the model or the data changed with it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.choice.paired import difference, standard_error
from orchestrator.methods import BASE
from orchestrator.query.changes import Change, Verdict, change_in, differing, judge
from orchestrator.query.labels import number
from orchestrator.query.reliability import is_finite, within_noise
from orchestrator.spec.sections import Tolerances
from orchestrator.store.reader import Row

_KL_RESOLUTION = 1e-7  # of float32, in which `kl_noise` is 0
_STANDARD_ERRORS = 2.0
_LOWER_IS_BETTER = {"perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte", "brier_score"}
_LOWER_IS_BETTER |= {"ter", "wer", "cer"}
_SAME_MODEL = {"dataset_fingerprint", "calibration_fingerprint", "threads"}
"""If nothing else differs, the unquantized model computes what it did before."""


def quality_changes(
    before: Row, after: Row, bases: tuple[Row | None, Row | None], tolerances: Tolerances
) -> list[Change]:
    """Compares two working rows. `bases` holds the working `base` row that goes with each, if it has one."""
    differs = differing(before, after)
    same_data = "dataset_fingerprint" not in differs
    found = []
    for column, limit in (("perplexity", tolerances.perplexity), ("wer", tolerances.wer)):
        if before[column] is None:
            continue
        if not (is_finite(before[column]) and is_finite(after[column])):
            found.append(_missing(before, after, column))
        elif same_data:
            found.append(_direct(before, after, column, limit))
            # A better checkpoint can hide that quantizing now costs more.
            if "model_fingerprint" in differs and found[-1].verdict != "regression":
                found += _harm(before, after, bases, column, limit, same_data)
        else:
            harm = _harm(before, after, bases, column, limit, same_data)
            found += harm or [_on_other_data(before, after, column, limit)]
    if before["kl_divergence"] is not None and after["method"] != BASE:
        found.append(_kl(before, after, tolerances.kl, same_data))
    return [*found, *_tasks(before, after, tolerances)]


def task_name(score: Mapping[str, Any]) -> str:
    """One of a row's `task_scores`, as a gate names it."""
    return f"{score['task']}/{score['metric']}"


def _missing(before: Row, after: Row, column: str) -> Change:
    found = change_in(before, after, column, "unchecked", note="one run has no such figure")
    return replace(found, before=number(before[column], 5), after=number(after[column], 5))


def _moved(column: str, old: float, new: float) -> float:
    return new - old if column == "wer" else new / old - 1


def _direct(before: Row, after: Row, column: str, limit: float) -> Change:
    change = _moved(column, before[column], after[column])
    return change_in(before, after, column, judge(change, limit), change)


def _on_other_data(before: Row, after: Row, column: str, limit: float) -> Change:
    """A score on other data proves something only if it stayed put, and nothing else changed."""
    found = replace(_direct(before, after, column, limit), stderr=None)
    if found.verdict == "within tolerance" and set(differing(before, after)) <= _SAME_MODEL:
        return found
    return replace(found, verdict="unchecked", note="scores on different data cannot be compared")


def _harm(
    before: Row, after: Row, bases: tuple[Row | None, Row | None], column: str, limit: float, same_data: bool
) -> list[Change]:
    """Compares what quantizing cost in each run: perplexity as a multiple of `base`'s, or WER above it."""
    figures, errors = [], []
    for row, base in zip((before, after), bases, strict=True):
        if row["method"] == BASE or base is None or not is_finite(base[column]):
            return []
        figures.append(row[column] - base[column] if column == "wer" else row[column] / base[column])
        paired = difference(column, row, base)
        errors.append(paired.stderr / (1 if column == "wer" else row[column]) if paired else 0.0)
    change = _moved(column, *figures)
    verdict, note = judge(change, limit), ""
    if not same_data:
        verdict, note = _allow_for_sampling(verdict, change - limit, math.hypot(*errors))
    found = change_in(before, after, column, verdict, change, note)
    return [replace(found, column=f"{column}_over_base", before=figures[0], after=figures[1], stderr=None)]


def _kl(before: Row, after: Row, limit: float, same_data: bool) -> Change:
    old, new = before["kl_divergence"], after["kl_divergence"]
    if not (is_finite(old) and is_finite(new)):
        return _missing(before, after, "kl_divergence")
    change = new / old - 1 if old else None
    verdict, note = judge(math.inf if change is None else change, limit), ""
    if abs(new - old) < _KL_RESOLUTION:
        verdict = "within tolerance"
    elif verdict != "within tolerance" and within_noise(before, after):
        verdict, note = "within tolerance", "less than kl_noise"
    if same_data:
        return change_in(before, after, "kl_divergence", verdict, change, note)
    if verdict == "regression":
        error = math.hypot(
            standard_error(before["window_kl"]) * (1 + limit), standard_error(after["window_kl"])
        )
        verdict, note = _allow_for_sampling(verdict, new - old * (1 + limit), error)
    return replace(change_in(before, after, "kl_divergence", verdict, change, note), stderr=None)


def _allow_for_sampling(verdict: Verdict, excess: float, stderr: float) -> tuple[Verdict, str]:
    """Other data is another sample, so a figure that is only just past its tolerance settles nothing."""
    if verdict == "regression" and excess <= _STANDARD_ERRORS * stderr:
        return "unchecked", "the other data may explain it"
    return verdict, ""


def _tasks(before: Row, after: Row, tolerances: Tolerances) -> Iterator[Change]:
    scores = {task_name(score): score for score in after["task_scores"] or ()}
    for old in before["task_scores"] or ():
        if not is_finite(old["value"]):
            continue
        new = scores.get(task_name(old))
        found = replace(change_in(before, after, "task_scores", "unchecked"), task=task_name(old))
        if new is None or not is_finite(new["value"]):
            yield replace(found, before=number(old["value"], 5), after="no score")
            continue
        higher = new["higher_is_better"]
        if higher is None:
            higher = new["metric"].partition(",")[0] not in _LOWER_IS_BETTER
        change = new["value"] - old["value"]
        error = math.hypot(old["stderr"] or 0, new["stderr"] or 0)
        # The metrics that come without a standard error are mostly perplexities.
        limit = tolerances.tasks * error if error else tolerances.perplexity * abs(old["value"])
        yield replace(
            found,
            before=old["value"],
            after=new["value"],
            verdict=judge(-change if higher else change, limit),
            change=change,
            note=f"standard error {number(error, 2)}" if error else "",
        )
