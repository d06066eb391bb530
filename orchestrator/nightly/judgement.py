"""The verdict on one run, from its own rows, its gates, its goal and its comparison with an earlier run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.query.compare import Comparison
from orchestrator.query.findings import Finding, nothing_quantized, texts, unhealthy_bases
from orchestrator.query.gates import check_gates
from orchestrator.query.goals import missed_goals
from orchestrator.query.labels import full_name, tell_apart
from orchestrator.store.manifest import Manifest
from orchestrator.store.nightly_state import Alarm
from orchestrator.store.reader import Row
from orchestrator.text import count


@dataclass
class Judgement:
    run: Manifest
    rows: Sequence[Row]
    comparison: Comparison | None
    """This is None if the run is itself the baseline, or if there is no baseline."""
    broken_gates: list[Finding]
    passed_limits: int
    missed_goals: list[Finding]
    unchecked: list[Finding]
    """The reasons why the absence of a regression would prove nothing."""
    failed: list[Finding] = field(default_factory=list)
    """The failed trials, where those count against the run."""

    @property
    def regressions(self) -> list[Finding]:
        return [Finding(c.text, c.trial_key) for c in self.comparison.regressions] if self.comparison else []

    @property
    def healthy(self) -> bool:
        """Whether every `base` works, as it must in a baseline."""
        return not unhealthy_bases(self.rows)

    @property
    def alarms(self) -> list[Alarm]:
        """The regressions, the broken gates and the missed goals, as reports show them."""
        return [
            *(Alarm(**vars(finding)) for finding in self.regressions),
            *(Alarm(**vars(finding), gate=True) for finding in self.broken_gates),
            *(Alarm(**vars(finding), goal=True) for finding in self.missed_goals),
        ]

    @property
    def doubts(self) -> list[Alarm]:
        """The trials that failed or could not be checked, and have no alarm to say more."""
        alarmed = {"", *(alarm.trial_key for alarm in self.alarms)}
        return [Alarm(**vars(f)) for f in (*self.unchecked, *self.failed) if f.trial_key not in alarmed]

    @property
    def uncompared(self) -> int:
        """How many trials were scored on rounded logits in only one of the runs."""
        return len(self.comparison.rounded_logits) if self.comparison else 0

    @property
    def exit_code(self) -> int:
        if self.alarms:
            return 3
        return 2 if self.unchecked or self.uncompared else 1 if self.failed else 0

    @property
    def other_outcomes(self) -> str:
        """What a headline says after the comparison's own outcome."""
        parts = [
            self.broken_gates and f"{count(len(self.broken_gates), 'gate check')} failed",
            self.missed_goals and f"{count(len(self.missed_goals), 'goal')} missed",
            self.unchecked and "quality could not be checked in full",
            self.failed and f"{count(len(self.failed), 'trial')} failed",
        ]
        if self.passed_limits and not self.broken_gates:
            parts.insert(0, f"{count(self.passed_limits, 'gate check')} passed")
        return "".join(f"; {part}" for part in parts if part)

    def sections(self, everything: bool = False) -> dict[str, list[str]]:
        """All that there is to say, by heading, with the causes of a bad verdict first."""
        findings = {
            "Regressions": self.regressions,
            "Broken gates": self.broken_gates,
            "Missed goals": self.missed_goals,
            "Could not be checked": self.unchecked,
            "Failed": self.failed,
        }
        sections = {heading: texts(found) for heading, found in findings.items()}
        sections |= self.comparison.sections(everything) if self.comparison else {}
        return {heading: lines for heading, lines in sections.items() if lines}

    def as_data(self) -> dict[str, Any]:
        return {
            "broken_gates": texts(self.broken_gates),
            "missed_goals": texts(self.missed_goals),
            "unchecked": texts(self.unchecked),
            "exit_code": self.exit_code,
        }


def judge_run(run: Manifest, rows: Sequence[Row], comparison: Comparison | None) -> Judgement:
    """Judges a run by the gates and the goal of its own spec. The rows need their `settings`."""
    tell_apart(rows)
    rows = sorted(rows, key=full_name)
    gates = check_gates(run.spec.get("gates") or (), rows)
    unchecked = unhealthy_bases(rows) or nothing_quantized(rows)
    if comparison:
        unchecked += [finding for finding in comparison.unchecked if finding.trial_key not in gates.held]
    missed = missed_goals(run, rows)
    return Judgement(run, rows, comparison, gates.broken, gates.passed, missed, unchecked + gates.unchecked)
