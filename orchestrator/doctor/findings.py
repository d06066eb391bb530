"""What the checks found, and the report that a user can pass on."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.redact import redact
from orchestrator.text import count, printable

Status = Literal["ok", "warning", "failed", "unchecked", "absent"]
_LOG_LINES = 25


class Finding(NamedTuple):
    """The result of one check. What is `absent` is optional."""

    check: str
    status: Status
    detail: str
    log: str = ""

    def cleaned(self) -> "Finding":
        """Leaves out this process's secrets and its user's home folder, and keeps only the end of the log."""
        home = str(Path.home())

        def clean(text: str) -> str:
            return redact(text).replace(f"{home}/", "~/") if len(home) > 1 else redact(text)

        lines = clean(self.log).strip().splitlines()[-_LOG_LINES:]
        return self._replace(detail=" ".join(clean(self.detail).split()), log="\n".join(lines))


@dataclass
class Report:
    """The findings on each node and device, by its title."""

    places: dict[str, list[Finding]] = field(default_factory=dict)

    def add(self, place: str, *findings: Finding) -> None:
        self.places.setdefault(place, []).extend(finding.cleaned() for finding in findings)

    @property
    def counts(self) -> Counter[Status]:
        return Counter(finding.status for findings in self.places.values() for finding in findings)

    def as_json(self) -> dict[str, list[dict[str, str]]]:
        return {place: [each._asdict() for each in self.places[place]] for place in sorted(self.places)}

    def __str__(self) -> str:
        lines, logs = [], []
        width = max((len(each.check) for findings in self.places.values() for each in findings), default=0)
        for place in sorted(self.places):
            lines.append(place)
            for check, status, detail, log in self.places[place]:
                shown = status.upper() if status == "failed" else status
                lines.append(f"  {shown:<9}  {check:<{width}}  {detail}")
                if log:
                    logs += [f"The log of {check} on {place}:", *textwrap.indent(log, "  ").splitlines(), ""]
            lines.append("")
        counts = self.counts
        summary = [f"{count(counts['ok'], 'check')} passed", f"{counts['failed']} failed"]
        summary += [f"{counts['unchecked']} did not run"] * bool(counts["unchecked"])
        verdict = f"{', '.join(summary)}, with {count(counts['warning'], 'warning')}."
        return "\n".join(map(printable, [*lines, *logs, verdict]))
