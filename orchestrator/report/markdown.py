"""The markdown report: the last night, the recommendation, the plot, the table, and what to know about its rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import quote

from orchestrator.methods import BASE
from orchestrator.query.best import Answer, spec_entry
from orchestrator.query.labels import bits_text, trial_name
from orchestrator.query.rankings import rankings_of
from orchestrator.query.runtimes import export_command
from orchestrator.query.tables import Table
from orchestrator.report.captions import (
    advice,
    caveats,
    figures_line,
    function_meanings,
    provenance,
    row_notes,
)
from orchestrator.report.cells import escape, to_markdown
from orchestrator.report.details import details, file_text
from orchestrator.report.nights import Notice
from orchestrator.store.location import Location
from orchestrator.store.reader import Row
from orchestrator.text import count, printable, shorten

_MOST_REASONS = 20


def recommendation(pick: Answer, plot: str, results: Location) -> str:
    """Writes one ranking's pick. `plot` names the file of its chart, which lies beside the report."""
    ranking = pick.ranking
    facts = [f"{what}: {text}." for what, text in details(pick.row, ranking.base)]
    blocks = [
        f"**{advice(pick)} {escape(trial_name(pick.row))}**: on {escape(ranking.dataset)}, {escape(pick.reason)}.",
        _bullets([escape(line) for line in [f"{figures_line(ranking, pick.row)}.", *facts, *caveats(pick)]]),
    ]
    if entry := spec_entry(pick.row):
        blocks.append(_fenced(entry, "yaml"))
    if command := export_command(pick.row, pick.runtime, results, named=True):
        blocks += ["Export it:", _fenced(command, "sh")]
    blocks.append(f"![{ranking.metric.label} against {ranking.size_label}]({quote(plot)})")
    return "\n\n".join(blocks)


def report(
    title: str,
    table: Table,
    recommendations: list[str],
    links: list[tuple[str, str]],
    nights: Sequence[Notice],
    results: Location,
) -> str:
    """Writes the whole file. Its notes refer to rows by the table's index column."""
    blocks = [f"# {escape(title)}", *(_night(notice, table) for notice in nights)]
    if recommendations:
        blocks += ["## Recommendation", *recommendations, "## Results"]
    blocks += [to_markdown(table.rows), "## Notes"]
    blocks.append(_bullets([f"{what}: {escape(text)}." for what, text in provenance(table)]))

    meanings = [f"{escape(method)}: {escape(meaning)}" for method, meaning in function_meanings(table.rows)]
    if table.imported_from and any(row["function"] for row in table.rows):
        meanings = ["The file does not say what each comb_N is. The numbers are its own, not quantsweep's."]
    collapsed, doubtful, noted = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, row in enumerate(table.rows):
        if row["status"] == "collapsed":
            collapsed[_brief(row)].append(index)
        for remark in table.remarks(row):
            doubtful[_brief({"error": remark})].append(index)
        for note in (*table.flags.get(row["trial_key"], ()), *row_notes(row)):
            noted[escape(note)].append(index)
    sections = {
        "Functions": meanings,
        "Collapsed: in the table, but never ranked": _by_index(table, collapsed),
        "Files, stored bits, runtimes, KL by position and tasks": _details(table),
        "About single rows": _by_index(table, noted),
        "Not up to date": _by_index(table, doubtful),
        "Failed": _unmeasured(table, "failed"),
        "Skipped": _unmeasured(table, "skipped"),
        "Pruned by a search": _unmeasured(table, "pruned"),
    }
    for heading, lines in sections.items():
        blocks += [f"### {heading}", _bullets(lines)] if lines else []
    if commands := _export_commands(table, results):
        blocks += ["### Export commands", _fenced("\n".join(commands), "sh")]
    blocks += ["### See also", _bullets([f"[{escape(text)}]({quote(target)})" for text, target in links])]
    return "\n\n".join(blocks) + "\n"


def _night(notice: Notice, table: Table) -> str:
    places = {row["trial_key"]: f"Row {index}, " for index, row in enumerate(table.rows)}
    reasons = [places.get(each.trial_key, "") + _brief({"error": each.text}) for each in notice.reasons]
    when = f"{escape(notice.state.sweep)}, {notice.started_at:%Y-%m-%d %H:%M} UTC"
    headline = f"**Night {notice.outcome}** ({when}): {notice.headline[0].lower()}{notice.headline[1:]}."
    return "\n\n".join(filter(None, [headline, _bullets(shorten(reasons, _MOST_REASONS))]))


def _export_commands(table: Table, results: Location) -> list[str]:
    ranked = {row["trial_key"] for ranking in rankings_of(table) for row in ranking.rows}
    return [
        f"# Row {index}, {printable(trial_name(row))}\n{command}"
        for index, row in enumerate(table.rows)
        if row["trial_key"] in ranked and (command := export_command(row, None, results, named=True))
    ]


def _details(table: Table) -> list[str]:
    lines = []
    for index, row in enumerate(table.rows):
        facts = [("File", text) for text in [file_text(row)] if text]
        if row["bits_per_weight"] and row["method"] != BASE:
            facts.append(("Stored bits per weight", bits_text(row)))
        if facts := facts + details(row):
            said = " ".join(f"{what}: {text}." for what, text in facts)
            lines.append(escape(f"Row {index}, {trial_name(row)}. {said}"))
    return lines


def _by_index(table: Table, groups: dict[str, list[int]]) -> list[str]:
    return [
        f"Row {indexes[0]}, {escape(trial_name(table.rows[indexes[0]]))}: {why}"
        if len(indexes) == 1
        else f"{count(len(indexes), 'row')} ({', '.join(map(str, indexes))}): {why}"
        for why, indexes in groups.items()
    ]


def _unmeasured(table: Table, status: str) -> list[str]:
    rows = [row for row in table.unmeasured if row["status"] == status]
    return sorted(f"{escape(trial_name(row))} on {escape(row['dataset'])}: {_brief(row)}" for row in rows)


def _brief(row: Row) -> str:
    reason = " ".join((row["error"] or "no reason was recorded").split())
    return escape(reason if len(reason) <= 500 else f"{reason[:500]}…")


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
