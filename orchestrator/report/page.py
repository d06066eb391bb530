"""The HTML pages. Each is one file that needs no network."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pyarrow as pa
from markupsafe import Markup

from orchestrator.query.best import Answer, spec_entry
from orchestrator.query.labels import bits_text, full_name, number, size_text, trial_name
from orchestrator.query.rankings import ACCURACY, KL, WER, Ranking, stored_bits, width_of
from orchestrator.query.reliability import fell_back_to_eager, is_finite, simulated
from orchestrator.query.runtimes import (
    EXPORT_FORMATS,
    export_command,
    from_anywhere,
    made_elsewhere,
    runtimes_of,
)
from orchestrator.query.sizes import has_file_size, shipped_size
from orchestrator.query.tables import Table
from orchestrator.query.tradeoffs import pareto_front, savings
from orchestrator.report import captions
from orchestrator.report.charts import bits_chart, position_chart, series_name, size_chart
from orchestrator.report.choices import choices_of, limits_of
from orchestrator.report.details import details, task_headings, task_scores, task_text
from orchestrator.report.heatmap import SHADES, heat_maps
from orchestrator.report.history import history
from orchestrator.report.nights import Notice, all_notices, kind_of
from orchestrator.report.replies import replies_section
from orchestrator.report.svg import NARROW, WIDE, mark
from orchestrator.store.location import Location
from orchestrator.store.nightly_state import SweepState
from orchestrator.store.reader import Row
from orchestrator.text import count

_ASSETS = Path(__file__).with_name("assets")
_STATUSES = ("ok", "collapsed", "failed", "skipped", "pruned")
# A column of figures: its heading, its name in the store, and how it is written.
_FIGURES: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("File MB", "file_size_mb", size_text),
    ("KL", "kl_divergence", functools.partial(number, digits=3)),
    ("KL p99", "kl_p99", functools.partial(number, digits=3)),
    ("WER", "wer", number),
    ("Perplexity", "perplexity", functools.partial(number, digits=5)),
    ("Accuracy", "accuracy", number),
    ("Memory MB", "model_size_mb", size_text),
    ("Peak MB", "peak_mem_alloc_mb", size_text),
    ("Step ms", "time_ms", functools.partial(number, digits=3)),
)
_LONGEST_NOTE = 2000


@dataclass(frozen=True)
class PageContext:
    """What a page shows besides its own table."""

    title: str
    index: str
    """The index page, relative to this one."""
    links: list[tuple[str, str]]
    other_settings: list[tuple[str, str]]
    is_default: bool
    """Whether `quantsweep best` takes this table without being told to."""
    states: list[SweepState]
    nights: list[Notice]
    past: pa.Table
    results: Location


@functools.cache
def asset(name: str) -> Markup:
    return Markup((_ASSETS / name).read_text(encoding="utf-8"))


def model_page(table: Table, picks: list[tuple[Ranking, Answer | None]], context: PageContext) -> str:
    """Renders a table's page, which shows the recommendation, then the charts, and then every trial."""
    rankings = [ranking for ranking, _ in picks]
    everything = table.rows + table.unmeasured
    template = _environment().get_template("model.html.j2")
    return template.render(
        context=context,
        results=context.results,
        places={row["trial_key"]: "" for row in everything},
        nights=context.nights,
        table=table,
        statuses=status_counts(table),
        sections=[_section(ranking, pick, context, len(rankings) > 1) for ranking, pick in picks],
        columns=[figure for figure in _FIGURES if any(row[figure[1]] for row in everything)],
        tasks=task_headings(everything),
        name_runtimes=any(row["runs_on"] for row in everything),
        lines=_lines(table, picks, context.states),
        runtime_names=list(EXPORT_FORMATS),
        widths=sorted(set(filter(None, map(width_of, everything)))),
        name_datasets=len({row["dataset"] for row in everything}) > 1,
        name_models=len({row["model"] for row in everything}) > 1,
        provenance=captions.provenance(table),
        meanings=captions.function_meanings(table.rows),
        shades=SHADES,
        replies=replies_section(table.rows, [pick.row for _, pick in picks if pick]),
    )


def index_page(entries: list[dict[str, Any]], states: list[SweepState], results: Location) -> str:
    """Every model's recommendation, and how each nightly sweep stands."""
    places = {key: quote(page) for entry in entries for key, page in entry.get("flagged", {}).items()}
    template = _environment().get_template("index.html.j2")
    return template.render(entries=entries, nights=all_notices(states), places=places, results=results)


def status_counts(table: Table) -> list[tuple[str, int]]:
    counts = Counter(row["status"] for row in table.rows + table.unmeasured)
    return [(status, counts[status]) for status in _STATUSES if counts[status]]


def _section(ranking: Ranking, pick: Answer | None, context: PageContext, several: bool) -> dict[str, Any]:
    alarmed = [a.trial_key for state in context.states if state.verdict for a in state.verdict.alarms]
    section: dict[str, Any] = {
        "ranking": ranking,
        "pick": pick,
        "heat_maps": heat_maps(ranking),
        "history": None
        if ranking.imported
        else history(ranking, pick.row if pick else None, context.past, alarmed),
    }
    if pick is None:
        return section
    by_width: dict[int, Row] = {}
    for row in ranking.rows:
        by_width.setdefault(width_of(row) or 0, row)
    choices = choices_of(ranking)
    pickable = [each.row for choice in choices for each in choice.picks]
    sizes = (WIDE, NARROW)
    return section | {
        "choices": choices,
        "limits": limits_of(ranking),
        "command": captions.best_command(ranking, several, not context.is_default, context.results),
        "by_runtime": [choice.recommended for choice in choices if choice.runtime and choice.recommended],
        "mixes": any(row["layer_types"] for row in ranking.rows),
        "size_charts": [size_chart(ranking, pick.row, size=size, others=pickable) for size in sizes],
        "bits_charts": [bits_chart(ranking, size) for size in sizes],
        "position_charts": [chart for size in sizes if (chart := position_chart(ranking, pick.row, size))],
        "by_width": [(width, by_width[width]) for width in sorted(by_width) if width],
        "savings": savings(ranking),
    }


def _lines(
    table: Table, picks: list[tuple[Ranking, Answer | None]], states: list[SweepState]
) -> list[dict[str, Any]]:
    """Lists the base row, then the ranked rows in order, and then all the rows that are not ranked."""
    lines: dict[str, dict[str, Any]] = {}
    for group, (ranking, pick) in enumerate(picks):
        front = {row["trial_key"] for row in pareto_front(ranking)}
        if ranking.base:
            lines[ranking.base["trial_key"]] = {"row": ranking.base, "rank": 0, "group": group}
        for rank, row in enumerate(ranking.rows, 1):
            facts = {"front": row["trial_key"] in front, "picked": pick is not None and row is pick.row}
            lines[row["trial_key"]] = {"row": row, "rank": rank, "group": group, **facts}
    alarms = [alarm for state in states if state.verdict for alarm in state.verdict.alarms]
    for row in sorted(table.rows + table.unmeasured, key=lambda row: _STATUSES.index(row["status"])):
        line = lines.setdefault(row["trial_key"], {"row": row, "rank": None, "group": len(picks)})
        flags = table.flags.get(row["trial_key"], [])
        kinds = sorted({kind_of(alarm) for alarm in alarms if alarm.trial_key == row["trial_key"]})
        line["flags"], line["alarms"] = flags, (kinds or ["flagged"]) if flags else []
        line["outdated"] = row["status"] == "ok" and bool(table.remarks(row))
        # The column of times says which rows are simulated.
        own = (note.replace(captions.SIMULATED_NOTE, "").strip() for note in captions.row_notes(row))
        line["notes"] = [note[:_LONGEST_NOTE] for note in (row["error"], *table.remarks(row), *own) if note]
        line["names"], line["labels"] = _names(row)
        line["file_size_mb"] = shipped_size(row) if has_file_size(row) else None
    return list(lines.values())


def _names(row: Row) -> tuple[str, str]:
    """What the filter knows of a trial: the names that it matches whole, and labels that it searches within."""
    width = width_of(row)
    names = [full_name(row), series_name(row), row["function"], row["params"], row["trial_id"]]
    names += [width and f"{width} bits", *runtimes_of(row)]
    labels = [row[column] for column in ("params", "calibration", "kernel", "sweep", "run_id")]
    return " ".join(filter(None, names)), " ".join(filter(None, [*labels, *(row["runs_on"] or ())]))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=number, trial_name=trial_name, count=count)
    environment.filters.update(task_scores=task_scores, task_text=task_text, runtimes=runtimes_of)
    environment.filters.update(size_text=size_text, bits_text=bits_text, from_anywhere=from_anywhere)
    environment.filters.update(stored_bits=stored_bits, width_of=width_of)
    environment.tests["simulated"] = simulated
    environment.tests["finite"] = is_finite
    environment.tests["eager"] = fell_back_to_eager
    environment.globals.update(asset=asset, mark=mark, KL=KL, WER=WER, ACCURACY=ACCURACY)
    environment.globals.update(figures=captions.figures, caveats=captions.caveats, details=details)
    environment.globals.update(advice=captions.advice)
    environment.globals.update(
        export_command=export_command, made_elsewhere=made_elsewhere, spec_entry=spec_entry
    )
    return environment
