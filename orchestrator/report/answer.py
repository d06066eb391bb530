"""What `quantsweep best` prints."""

import textwrap
from typing import Any

from tabulate import tabulate

from orchestrator.query.best import Answer, logits_warning, near_miss, spec_entry
from orchestrator.query.labels import bits_text, number, size_text, trial_name
from orchestrator.query.reliability import below_noise, fell_back_to_eager, simulated
from orchestrator.query.runtimes import export_command, made_elsewhere, runtimes_of
from orchestrator.query.sizes import has_file_size, share_of_original
from orchestrator.query.tradeoffs import pareto_front, savings
from orchestrator.report.captions import advice, caveats, figures_line, names
from orchestrator.report.details import details
from orchestrator.store.location import Location
from orchestrator.store.reader import Row
from orchestrator.store.schema import TABLE_COLUMNS
from orchestrator.text import count, json_safe, printable

_FIELDS = (
    *TABLE_COLUMNS,
    *("function", "calibration", "kl_divergence", "bits_per_weight", "model_size_mb"),
    *("trial_id", "trial_key", "run_id", "imported_from"),
    *("kl_noise", "logits_dtype", "cuda_graphs", "streamed", "notes"),
    *("file_size_mb", "original_size_mb", "runs_on", "kernel", "kl_p99", "position_kl", "task_scores"),
    *("answer_agreement", "answer_loops", "tool_call_agreement"),
)


def as_text(pick: Answer, results: Location) -> str:
    ranking, row, metric = pick.ranking, pick.row, pick.ranking.metric
    source = ", ".join(table.setting for table in ranking.tables)
    lines = [
        f"{ranking.model} on {ranking.dataset} ({'imported from ' if ranking.imported else ''}{source})",
        "",
        f"{advice(pick)} {_name(row)}: {pick.reason}, of {count(len(ranking.rows), 'working trial')}.",
        f"  {figures_line(ranking, row)}",
        *(f"  {what}: {text}" for what, text in details(row, ranking.base)),
        *(f"  {line}" for line in caveats(pick, most=12)),
    ]
    if better := near_miss(pick):
        lines.append(
            f"  Just past the limit, {_name(better)} has {metric.label} {number(better[metric.column])} at "
            f"{bits_text(better)} bits and {size_text(ranking.size(better))} MB."
        )
    if entry := spec_entry(row):
        lines += ["", "Spec entry:", textwrap.indent(entry, "  ")]
    if command := export_command(row, pick.runtime, results, named=True):
        lines += ["", f"Export it: {command}"]
    elif path := made_elsewhere(row):
        lines += ["", f"It was quantized elsewhere and needs no export: {printable(path)}"]
    if conditions := runtimes_of(row).get(pick.runtime or ""):
        lines.append(f"Conditions in {pick.runtime}: {printable(conditions)}")

    lines += ["", _front(pick)]
    if quiet := [other for other in pareto_front(ranking) if below_noise(other)]:
        lines.append(f"KL is below the noise of 16-bit arithmetic for: {names(quiet, 12)}.")
    saved = [
        [
            _name({**vars(saving), "bits": None, "imported_from": saving.source}),
            f"{saving.bits:+.2f}",
            ", ".join(f"{bits:+.2f} at {width}" for width, bits in saving.by_width.items()),
        ]
        for saving in savings(ranking)
    ]
    if saved:
        lines += [
            "",
            _table(saved, [f"Bits saved over woq at equal {metric.label}", "median", "by code width"]),
        ]
    else:
        lines += [
            "",
            "Bits saved over woq: unknown; that takes plain woq at widths on both sides of another method.",
        ]
    return "\n".join(lines)


def _front(pick: Answer) -> str:
    """The Pareto front as a table, without the columns that none of its rows has."""
    ranking, metric = pick.ranking, pick.ranking.metric
    cells = []
    for row in pareto_front(ranking):
        share, older = share_of_original(row), ranking.size_label == "file size" and not has_file_size(row)
        time = number(row["time_ms"]) + (" (eager)" if fell_back_to_eager(row) else "")
        cells.append(
            {
                "Pareto front": _name(row)
                + " (flagged)" * bool(ranking.flags(row))
                + " *" * (row is pick.row),
                f"{ranking.size_label} MB": size_text(ranking.size(row)) + (" (in memory)" if older else ""),
                "saves": f"{1 - share:z.0%}" if share else "",
                "bits" if ranking.imported else "stored bits": bits_text(row),
                metric.label: number(row[metric.column]),
                "KL p99": "" if row["kl_p99"] is None else number(row["kl_p99"]),
                "step ms": "simulated" if simulated(row) else time,
                "runs on": printable(", ".join(runtimes_of(row))),
            }
        )
    headers = [
        header for header in (cells[0] if cells else ["Pareto front"]) if any(c[header] for c in cells)
    ]
    return _table([[line[header] for header in headers] for line in cells], headers)


def as_data(pick: Answer, results: Location | None = None) -> dict[str, Any]:
    ranking = pick.ranking
    return {
        "model": ranking.model,
        "dataset": ranking.dataset,
        "settings": [table.setting for table in ranking.tables],
        "metric": ranking.metric.column,
        "reason": pick.reason,
        "best": _fields(pick.row),
        "flags": pick.flags,
        "remarks": ranking.remarks(pick.row),
        "warnings": [warning for table in ranking.tables if (warning := logits_warning(table))]
        + pick.warnings,
        "runtime": pick.runtime,
        "conditions": runtimes_of(pick.row).get(pick.runtime or "") or None,
        "export_command": export_command(pick.row, pick.runtime, results),
        "instead_of": pick.instead_of and _fields(pick.instead_of),
        "searches": [
            {
                "sweep": search.sweep,
                "run_id": search.run_id,
                "goal": {"runtime": search.goal.runtime or None, **search.goal.limits},
                "met": search.met,
                "pick": _fields(search.row),
            }
            for search in ranking.searches
        ],
        "within_noise": [_fields(row) for row in pick.within_noise],
        "spec_entry": spec_entry(pick.row),
        "tied": [_fields(row) for row in pick.tied] if pick.paired else None,
        "cannot_tell_apart": [_fields(row) for row in pick.undecided] if pick.paired else None,
        "pareto_front": [_fields(row) for row in pareto_front(ranking)],
        "bits_saved": [{**vars(saving), "bits": saving.bits} for saving in savings(ranking)],
    }


def _fields(row: Row) -> Row:
    return json_safe({name: row[name] for name in _FIELDS}) | {"below_noise": below_noise(row)}


def _name(row: Row) -> str:
    """Names a trial, with its file if it was imported, because each file numbers its functions in its own way."""
    return printable(trial_name(row) + (f" [{row['imported_from']}]" if row["imported_from"] else ""))


def _table(rows: list[list[str]], headers: list[str]) -> str:
    alignment = [
        "left",
        *("left" if header.startswith(("by ", "runs ")) else "right" for header in headers[1:]),
    ]
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment if rows else None)
