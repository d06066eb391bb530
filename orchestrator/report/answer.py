"""What `quantsweep best` prints."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from tabulate import tabulate

from orchestrator.query.best import Pick, logits_warning, near_miss, spec_entry
from orchestrator.query.labels import number, trial_name
from orchestrator.query.rankings import stored_bits
from orchestrator.query.reliability import below_noise, fell_back_to_eager
from orchestrator.query.tradeoffs import pareto_front, savings
from orchestrator.report.captions import caveats, figures_line, names
from orchestrator.store.reader import Row
from orchestrator.store.schema import TABLE_COLUMNS
from orchestrator.text import count, json_safe

_FIELDS = (
    *TABLE_COLUMNS,
    *("function", "calibration", "kl_divergence", "bits_per_weight", "model_size_mb"),
    *("trial_id", "trial_key", "run_id", "imported_from"),
    *("kl_noise", "logits_dtype", "cuda_graphs", "streamed", "notes"),
)


def as_text(pick: Pick, results: Path) -> str:
    ranking, row, metric = pick.ranking, pick.row, pick.ranking.metric
    source = ", ".join(table.setting for table in ranking.tables)
    lines = [
        f"{ranking.model} on {ranking.dataset} ({'imported from ' if ranking.imported else ''}{source})",
        "",
        f"Ship {_name(row)}: {pick.reason}, of {count(len(ranking.rows), 'working trial')}.",
        f"  {figures_line(ranking, row)}",
        *(f"  {line}" for line in caveats(pick, most=12)),
    ]
    if better := near_miss(pick):
        lines.append(
            f"  Just past the limit, {_name(better)} has {metric.label} {number(better[metric.column])} at "
            f"{stored_bits(better):.4g} bits and {number(ranking.size(better))} MB."
        )
    if entry := spec_entry(row):
        where = "" if results == Path("results") else f" --results {shlex.quote(str(results))}"
        lines += ["", "Spec entry:", textwrap.indent(entry, "  ")]
        lines += ["", f"Export it: quantsweep export {row['trial_id']} DIR{where}"]

    front = [
        [
            _name(other) + (" *" if other is row else ""),
            *map(number, (ranking.size(other), stored_bits(other), other[metric.column])),
            number(other["time_ms"]) + (" (eager)" if fell_back_to_eager(other) else ""),
        ]
        for other in pareto_front(ranking)
    ]
    lines += [
        "",
        _table(front, ["Pareto front", f"{ranking.size_label} MB", "bits", metric.label, "step ms"]),
    ]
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


def as_data(pick: Pick) -> dict[str, Any]:
    ranking = pick.ranking
    return {
        "model": ranking.model,
        "dataset": ranking.dataset,
        "settings": [table.setting for table in ranking.tables],
        "metric": ranking.metric.column,
        "reason": pick.reason,
        "best": _fields(pick.row),
        "remarks": ranking.remarks(pick.row),
        "warnings": [warning for table in ranking.tables if (warning := logits_warning(table))],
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
    return f"{trial_name(row)} [{row['imported_from']}]" if row["imported_from"] else trial_name(row)


def _table(rows: list[list[str]], headers: list[str]) -> str:
    alignment = ["left", *("left" if header.startswith("by ") else "right" for header in headers[1:])]
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment if rows else None)
