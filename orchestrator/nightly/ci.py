"""Writes a verdict for CI, as JUnit XML and as a markdown summary."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from xml.etree import ElementTree

from orchestrator.nightly.judgement import Judgement
from orchestrator.query.findings import Finding, fate, works
from orchestrator.query.labels import trial_name
from orchestrator.redact import redact
from orchestrator.report.cells import escape
from orchestrator.text import printable, shorten

_MOST_LINES = 100  # in a section of the summary
_LINE_START = re.compile(r"^[-+#]|^\d+(?=[.)])")
_WORDS = {0: "Passed", 1: "A trial failed", 2: "Not checked", 3: "Failed", 130: "Interrupted"}


@dataclass
class Ending:
    """How `nightly` or `compare` ended. It has no judgement if the command was cut short or stepped aside."""

    name: str
    exit_code: int
    headline: str
    sections: Mapping[str, Sequence[str]] = field(default_factory=dict)
    judgement: Judgement | None = None

    @property
    def lines(self) -> list[str]:
        return [line for lines in self.sections.values() for line in lines]

    @property
    def text(self) -> str:
        blocks = ["\n  ".join([f"{heading}:", *lines]) for heading, lines in self.sections.items()]
        return "\n\n".join([self.headline, *blocks])


def markdown_summary(ending: Ending) -> str:
    """The verdict and its reasons. Nothing in a label or an error becomes markup."""

    def escaped(text: str) -> str:
        # At the start of a line, these would open a heading or a list.
        return _LINE_START.sub(
            lambda found: f"&#{ord(found[0][0])};{found[0][1:]}", escape(_plain(text).strip())
        )

    word = _WORDS[ending.exit_code] if ending.exit_code or ending.judgement else "Skipped"
    blocks = [f"## {word}: {escaped(ending.name)}", escaped(ending.headline)]
    for heading, lines in ending.sections.items():
        blocks.append(f"### {escaped(heading)}")
        blocks.append("\n".join(f"- {escaped(line)}" for line in shorten(list(lines), _MOST_LINES)))
    return "\n\n".join(blocks) + "\n"


def junit_xml(ending: Ending) -> str:
    """One test for the verdict, which fails whenever the exit code is not 0, and one for each trial."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_plain(ending.name))

    def add(group: str, name: str, kind: str | None, lines: Sequence[str], seconds: float | None = 0) -> None:
        names = {"classname": _plain(group), "name": _plain(name), "time": f"{seconds or 0:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", names)
        if kind:
            ElementTree.SubElement(case, kind, message=_plain(lines[0])).text = "\n".join(map(_plain, lines))

    judgement = ending.judgement
    overall = {0: None if judgement else "skipped", 3: "failure"}.get(ending.exit_code, "error")
    add(ending.name, "verdict", overall, [ending.headline, *ending.lines])
    if judgement:
        failures = _by_trial([*judgement.regressions, *judgement.broken_gates, *judgement.missed_goals])
        errors = _by_trial([*judgement.unchecked, *judgement.failed])
        rounded = judgement.comparison.rounded_keys if judgement.comparison else ()
        for key in rounded:
            errors[key].append("one of the two runs scored it on 16-bit logits, so it was not compared")
        for row in judgement.rows:
            key = row["trial_key"]
            kind = (
                "failure" if failures[key] else "error" if errors[key] else None if works(row) else "skipped"
            )
            lines = [*failures[key], *errors[key]] or [fate(row)]
            add(f"{row['model']} on {row['dataset']}", trial_name(row), kind, lines, row["trial_s"])
    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in totals.items()}
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _by_trial(findings: Sequence[Finding]) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for finding in findings:
        texts[finding.trial_key].append(finding.text)
    return texts


def _plain(text: str) -> str:
    """XML cannot hold control characters even when they are escaped."""
    return printable(redact(text))
