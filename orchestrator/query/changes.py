"""What changed in one trial between two runs, and whether that is a regression."""

import json
import math
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.choice.paired import difference
from orchestrator.query.labels import full_name, number
from orchestrator.query.reliability import never_fit, timed_alike
from orchestrator.spec.sections import Tolerances
from orchestrator.store.reader import Row
from orchestrator.text import printable

Verdict = Literal[
    "regression", "unchecked", "improvement", "unconfirmed", "noise", "changed", "within tolerance"
]

_SOUNDNESS = {"ok": 2, "collapsed": 1, "skipped": 0, "failed": 0}
_ABSOLUTE = ("wer", "wer_over_base", "task_scores")
_LABELS = {
    "wer": "WER",
    "kl_divergence": "KL",
    "perplexity_over_base": "perplexity as a multiple of base's",
    "wer_over_base": "WER above base's",
    "peak_mem_alloc_mb": "peak memory",
    "time_ms": "decoding step",
}
_UNITS = {"peak_mem_alloc_mb": " MB", "time_ms": " ms"}
CAUSES = {
    "model_fingerprint": "model content",
    "dataset_fingerprint": "data",
    "calibration_fingerprint": "calibration data",
    "checkpoint": "checkpoint content",
    "chat_template": "chat template",
    "tasks": "task files or their harness",
    "method_version": "method version",
    "hessians": "use of the calibration windows",
    "torch_version": "torch",
    "transformers_version": "transformers",
    "torchao_version": "torchao",
    "quantsweep_version": "quantsweep",
    "device_name": "hardware",
    "threads": "threads",
    "kernel": "kernel",
    "compute_dtype": "compute dtype",
    "seed": "seed",
}


@dataclass(frozen=True)
class Change:
    """A change in one figure of a trial, or in its status."""

    model: str
    trial: str
    trial_key: str
    column: str
    before: float | str
    after: float | str
    verdict: Verdict
    change: float | None = None
    """The change is relative, except for word error rates and task scores, where it is absolute."""
    stderr: float | None = None
    """This is the standard error of the paired difference, in the figure's own unit. It does not affect the verdict."""
    note: str = ""
    causes: tuple[str, ...] = ()
    """What else differs between the two rows."""
    task: str | None = None
    """The task and its metric, if the column is `task_scores`."""

    @property
    def text(self) -> str:
        details, label = [], self.task or _LABELS.get(self.column, self.column)
        if isinstance(self.before, str) or isinstance(self.after, str):
            text = f"{self.trial}: {label} {self.before} → {self.after}"
        else:
            figures = f"{number(self.before, 5)} → {number(self.after, 5)}{_UNITS.get(self.column, '')}"
            text = f"{self.trial}: {label} {figures}"
        if self.change is not None and self.column in _ABSOLUTE:
            details.append(f"{self.change:+.4f}")
        elif self.change is not None:
            details.append(f"{self.change:+.2%}" if self.change < 9 else f"{self.change + 1:,.0f}-fold")
        details += [] if self.stderr is None else [f"paired standard error {number(self.stderr, 2)}"]
        details += [self.note] if self.note else []
        text += f" ({', '.join(details)})" if details else ""
        return printable(text + (f"; changed: {', '.join(self.causes)}" if self.causes else ""))


def with_inputs(row: Row) -> Row:
    """Adds those of `CAUSES` that a row has only in its `settings`."""
    trial = json.loads(row["settings"] or "{}")
    model = trial.get("model", {})
    template = (model["chat_template"] or "none") if "chat_template" in model else None
    found = {"chat_template": template, "method_version": trial.get("method_version")}
    found["hessians"] = "some held out" if trial.get("held_out") else "all in the Hessians"
    return found | trial.get("inputs", {}) | row


def differing(before: Row, after: Row) -> list[str]:
    """Returns those of `CAUSES` for which both rows have a value and the values differ."""
    return [c for c in CAUSES if None not in (before.get(c), after.get(c)) and before[c] != after[c]]


def like_hardware(before: Row, after: Row) -> bool:
    """Whether they were measured on the same kind of device and, on a CPU, with as many threads."""
    same_cores = before["device"] != "cpu" or before["threads"] == after["threads"]
    return bool(before["device_name"] == after["device_name"] and same_cores)


def times_compare(before: Row, after: Row) -> bool:
    """Whether their times were taken on like hardware and in the same way."""
    return like_hardware(before, after) and timed_alike(before, after)


def change_in(
    before: Row, after: Row, column: str, verdict: Verdict, change: float | None = None, note: str = ""
) -> Change:
    """Describes how one column differs between a trial's two rows."""
    paired = None if change is None else difference(column, after, before)
    names = (after["model"], full_name(after), after["trial_key"], column)
    causes = tuple(CAUSES[name] for name in differing(before, after))
    stderr = paired.stderr if paired else None
    return Change(*names, before[column], after[column], verdict, change, stderr, note, causes)


def judge(worsening: float, limit: float) -> Verdict:
    """The verdict on a figure that got worse by this much, or better if it is negative."""
    if abs(worsening) <= limit or math.isclose(abs(worsening), limit):
        return "within tolerance"
    return "improvement" if worsening < 0 else "regression"


def status_change(before: Row, after: Row) -> Change:
    """Judges two rows whose statuses differ."""
    was, now = _SOUNDNESS.get(before["status"]), _SOUNDNESS.get(after["status"])
    verdict: Verdict = "changed"  # to or from `pruned`, which is a search's choice
    if was is not None and now is not None and was != now:
        verdict = "regression" if now < was else "improvement"
    elif after["status"] == "failed" or (before["status"], after["status"]) == ("pruned", "skipped"):
        verdict = "regression"
    return change_in(before, after, "status", verdict, note=" ".join((after["error"] or "").split())[:300])


def cost_changes(before: Row, after: Row, again: Row | None, tolerances: Tolerances) -> list[Change]:
    """Compares the memory and time of two working rows. `again` is a second measurement of `after`."""
    limits = {
        "peak_mem_alloc_mb": tolerances.memory if before["device"] == after["device"] else None,
        "time_ms": tolerances.time if times_compare(before, after) else None,
    }
    result = []
    if never_fit(before) != never_fit(after) and like_hardware(before, after):
        fit = change_in(
            before, after, "peak_mem_alloc_mb", "regression" if never_fit(after) else "improvement"
        )
        states = {False: "fits the device", True: "does not fit"}
        result.append(replace(fit, before=states[never_fit(before)], after=states[never_fit(after)]))
    for column, limit in limits.items():
        if limit is None or not before[column] or after[column] is None:
            continue
        change = after[column] / before[column] - 1
        verdict, note = judge(change, limit), ""
        if verdict == "regression" and column == "time_ms":
            verdict, note = _confirm(before, after, again, limit)
        result.append(change_in(before, after, column, verdict, change, note))
    return result


def _confirm(before: Row, after: Row, again: Row | None, limit: float) -> tuple[Verdict, str]:
    if excuse := _excuse(before, after, limit):
        return "noise", excuse
    if again is None or again["time_ms"] is None or not times_compare(before, again):
        return "unconfirmed", "measured once"
    second = f"{number(again['time_ms'], 5)} ms when measured again"
    if again["time_ms"] <= before["time_ms"] * (1 + limit):
        return "noise", second
    excuse = _excuse(before, again, limit)
    return ("noise", f"{second}, but {excuse}") if excuse else ("regression", second)


def _excuse(before: Row, slower: Row, limit: float) -> str | None:
    """Says why the machine may have caused a time past the tolerance. A busy machine can be slow twice in a row."""
    allowed, spread = before["time_ms"] * (1 + limit), slower["time_ms_iqr"] or 0.0
    if slower["time_ms"] - spread <= allowed:
        return f"its steps varied by {number(spread, 3)} ms"
    if before["yardstick_ms"] and slower["yardstick_ms"]:
        host = slower["yardstick_ms"] / before["yardstick_ms"]
        if slower["time_ms"] - spread <= allowed * host:
            return f"the machine itself was {host - 1:.0%} slower"
    return None
