"""Compares two runs, trial by trial."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.methods import BASE, code_width
from orchestrator.query.changes import (
    CAUSES,
    Change,
    cost_changes,
    differing,
    like_hardware,
    status_change,
    with_inputs,
)
from orchestrator.query.findings import Finding, fate, texts, working_bases, works
from orchestrator.query.labels import full_name, tell_apart
from orchestrator.query.quality import quality_changes
from orchestrator.query.reliability import never_fit, timed_alike
from orchestrator.query.runs import WITH_SETTINGS, rechecks_of, rows_of, rows_of_each
from orchestrator.query.runtimes import made_elsewhere
from orchestrator.spec.sections import Tolerances
from orchestrator.store.location import Location
from orchestrator.store.logits import has_rounded_logits
from orchestrator.store.manifest import Manifest
from orchestrator.store.reader import Row
from orchestrator.store.schema import MEASURED
from orchestrator.text import count, printable, shorten

_HEADINGS = {
    "unconfirmed": "Slower, but not confirmed by a second measurement",
    "noise": "Slower, but within the machine's noise",
    "improvement": "Improvements",
    "changed": "Other changes",
}
_LONGEST_LIST = 10


@dataclass
class Comparison:
    before: str
    after: str
    tolerances: dict[str, float]
    matched: int = 0
    changes: list[Change] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """These are the differences in libraries, model content, checkpoint files, data and hardware."""
    warnings: list[str] = field(default_factory=list)
    """What could not be compared, and why."""
    only_before: list[str] = field(default_factory=list)
    only_after: list[str] = field(default_factory=list)
    rounded_logits: list[str] = field(default_factory=list)
    """Trials of both runs that were not compared, because one run scored them on 16-bit logits."""
    rounded_keys: list[str] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    """The quality that only one of the runs measured, or that cannot be held against the other's."""

    def having(self, verdict: str) -> list[Change]:
        return [change for change in self.changes if change.verdict == verdict]

    @property
    def regressions(self) -> list[Change]:
        return self.having("regression")

    def as_data(self) -> dict[str, Any]:
        found = {
            "regressions": [c.text for c in self.regressions],
            "unchecked": texts(self.unchecked),
        }
        return {**asdict(self), **found}

    @property
    def headline(self) -> str:
        outcome = count(len(self.regressions), "regression") if self.regressions else "no regression"
        if self.rounded_logits:
            outcome += f"; {count(len(self.rounded_logits), 'trial')} could not be compared"
        return f"{self.before} → {self.after}: {count(self.matched, 'trial')} matched, {outcome}"

    def sections(self, everything: bool = False) -> dict[str, list[str]]:
        """Lines by heading, about everything but the regressions and what was unchecked."""
        within = self.having("within tolerance")
        largest = {
            change.column: change
            for change in sorted(within, key=lambda c: abs(c.change or 0))
            if change.change
        }
        most = sys.maxsize if everything else _LONGEST_LIST
        return {
            "What differed between the runs": self.differences
            or ["nothing in libraries, models, data or hardware"],
            "Not compared": self.warnings,
            **{
                heading: [change.text for change in self.having(verdict)]
                for verdict, heading in _HEADINGS.items()
            },
            "Within tolerance" if everything else "Largest changes within tolerance": [
                change.text for change in (within if everything else largest.values())
            ],
            "Scored on 16-bit logits in one of the runs": shorten(self.rounded_logits, most),
            f"Only in {self.before}": shorten(self.only_before, most),
            f"Only in {self.after}": shorten(self.only_after, most),
        }


def compare_runs(
    results: Location, manifests: Sequence[Manifest], before: Manifest, after: Manifest
) -> Comparison:
    """What changed from one run to the other, by the tolerances of the spec of `after`."""
    tolerances = Tolerances.model_validate(after.spec.get("tolerances") or {})
    result = Comparison(before.run_id, after.run_id, tolerances.model_dump())
    (old, old_lost), (new, new_lost) = rows_of_each(results, [before, after], WITH_SETTINGS)
    old, new = list(map(with_inputs, old)), list(map(with_inputs, new))
    for run, lost in ((before, old_lost), (after, new_lost)):
        if lost:
            result.warnings.append(f"{count(lost, 'row')} of {run.run_id} cannot be read from the store")
    again = {
        row["trial_key"]: row for run in rechecks_of(manifests, after) for row in rows_of(results, run)[0]
    }
    pairs, gone, added = _match(old, new)
    apart = [now for was, now in pairs if not _same_logits(was, now)]
    pairs = [(was, now) for was, now in pairs if _same_logits(was, now)]
    # The default dtype changed along with the logits, and gave some trials another key.
    retyped = {_labels(row) for row in gone if has_rounded_logits(row)}
    apart += [row for row in added if _labels(row) in retyped and not has_rounded_logits(row)]
    replaced = retyped & set(map(_labels, apart))
    dropped = [row for row in gone if _labels(row) not in replaced]
    tell_apart(old)
    tell_apart(new)
    result.rounded_logits = sorted(map(full_name, apart))
    result.rounded_keys = [row["trial_key"] for row in apart]
    if apart:
        result.warnings.append(
            f"{count(len(apart), 'trial')}: one run has scores from logits that an earlier release rounded "
            "to 16 bits, and those compare only with each other"
        )
    result.matched = len(pairs)
    result.only_before, result.only_after = sorted(map(full_name, gone)), sorted(map(full_name, added))
    old_bases, new_bases = working_bases(old), working_bases(new)
    for was, now in sorted(pairs, key=lambda pair: full_name(pair[1])):
        second = again.get(now["trial_key"])
        second = second if second and second["trial_id"] == now["trial_id"] else None
        if was["status"] != now["status"]:
            result.changes.append(status_change(was, now))
        elif now["status"] == "ok":
            group = now["model"], now["dataset"]
            changes = quality_changes(was, now, (old_bases.get(group), new_bases.get(group)), tolerances)
            if was["hessians"] != now["hessians"]:  # other weights, so the earlier scores set no limit
                changes = [replace(c, verdict="changed") if c.verdict == "regression" else c for c in changes]
            result.changes += changes
            result.changes += cost_changes(was, now, second, tolerances)
    result.differences = sorted(
        {printable(_difference(c, was, now)) for was, now in pairs for c in differing(was, now)}
    )
    for column in ("model", "dataset"):
        had, has = ({row[column] for row in rows} for rows in (old, new))
        for name in sorted(had ^ has):
            only = before if name in had else after
            result.differences.append(printable(f"{column} {name}: only in {only.run_id}"))
    result.unchecked = [Finding(change.text, change.trial_key) for change in result.having("unchecked")]
    result.unchecked += _without_scores(result, pairs, added) + _no_longer_measured(result, dropped, new)
    if new_lost:
        result.unchecked.append(Finding(f"{after.run_id} has lost {count(new_lost, 'row')}"))
    if not pairs and not apart:
        result.unchecked.append(Finding("the two runs have no trial in common, so nothing was compared"))

    measured = [(was, now) for was, now in pairs if was["status"] in MEASURED and now["status"] in MEASURED]
    reasons = {
        "quality of {} on the same data: the data changed, so each is held to its harm against base": (
            lambda a, b: b["method"] != BASE and a["dataset_fingerprint"] != b["dataset_fingerprint"]
        ),
        "memory of {}: one ran on a GPU and the other did not": lambda a, b: a["device"] != b["device"],
        "time of {}: the hardware or its threads differ": lambda a, b: not like_hardware(a, b),
        "time of {}: only one run used CUDA graphs": lambda a, b: (
            None not in (a["time_ms"], b["time_ms"]) and not timed_alike(a, b)
        ),
        "time and memory of {}: the model fit the device in only one run": lambda a, b: (
            never_fit(a) != never_fit(b)
        ),
    }
    for reason, applies in reasons.items():
        if amount := sum(applies(was, now) for was, now in measured):
            result.warnings.append(reason.format(count(amount, "trial")))
    return result


def _without_scores(result: Comparison, pairs: list[tuple[Row, Row]], added: list[Row]) -> list[Finding]:
    """Finds the trials that have no scores in the earlier run to be held to."""
    causes = [
        (now, f"its row in {result.before} is {fate(was)}")
        for was, now in pairs
        if was["status"] != "ok" and works(now)
    ]
    causes += [
        (now, f"a release that calibrated in another way made its row in {result.before}")
        for was, now in pairs
        if was["status"] == now["status"] == "ok" and was["hessians"] != now["hessians"]
    ]
    causes += [
        (row, f"it is not in {result.before}")
        for row in added
        if row["status"] in MEASURED and row["trial_key"] not in result.rounded_keys
    ]
    found = [
        Finding(f"{full_name(row)}: not compared, since {cause}", row["trial_key"]) for row, cause in causes
    ]
    return sorted(found, key=lambda finding: finding.text)


def _no_longer_measured(result: Comparison, gone: list[Row], new: list[Row]) -> list[Finding]:
    """Finds the trials that the earlier run scored and the later one lacks. A whole model takes one sentence."""
    present = {(row["model"], row["dataset"]) for row in new}
    found = []
    for row in (row for row in gone if row["status"] in MEASURED):
        whole = (row["model"], row["dataset"]) not in present
        name = printable(f"{row['model']} on {row['dataset']}") if whole else full_name(row)
        found.append(Finding(f"{name}: not measured, although {result.before} measured it", row["trial_key"]))
    return sorted(found, key=lambda finding: finding.text)


def _match(old: list[Row], new: list[Row]) -> tuple[list[tuple[Row, Row]], list[Row], list[Row]]:
    """Pairs rows by `trial_key`. The key includes the device's name, so the rest are then paired across devices."""
    waiting = {row["trial_key"]: row for row in old}
    pairs = [(waiting.pop(row["trial_key"]), row) for row in new if row["trial_key"] in waiting]
    paired = {now["trial_key"] for _, now in pairs}
    elsewhere = defaultdict(list)
    for row in waiting.values():
        elsewhere[_without_device(row)].append(row)
    added = []
    for row in (row for row in new if row["trial_key"] not in paired):
        twins = elsewhere[_without_device(row)]
        if len(twins) == 1 and twins[0]["device_name"] != row["device_name"]:
            pairs.append((waiting.pop(twins.pop()["trial_key"]), row))
        else:
            added.append(row)
    return pairs, list(waiting.values()), added


def _same_logits(was: Row, now: Row) -> bool:
    """Whether two rows compare. One without scores always does, so a trial that starts failing is a regression."""
    measured = was["status"] in MEASURED and now["status"] in MEASURED
    return not measured or has_rounded_logits(was) == has_rounded_logits(now)


def _without_device(row: Row) -> tuple[object, ...]:
    return *_labels(row), row["dtype"]


def _labels(row: Row) -> tuple[object, ...]:
    labels = [row[c] for c in ("model", "dataset", "method", "params", "clip", "calibration", "protocol")]
    return *labels, code_width(row)


def _difference(column: str, was: Row, now: Row) -> str:
    owner = {
        "model_fingerprint": "model",
        "dataset_fingerprint": "dataset",
        "calibration_fingerprint": "calibration",
        "chat_template": "model",
        "tasks": "model",
        "method_version": "method",
    }
    if subject := made_elsewhere(now) if column == "checkpoint" else now.get(owner.get(column, "")):
        return f"{CAUSES[column]} of {subject}: {was[column][:12]} → {now[column][:12]}"
    return f"{CAUSES[column]}: {was[column]} → {now[column]}"
