"""`quantsweep run`."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.common import (
    DEFAULT_RESULTS,
    Address,
    Json,
    Only,
    Results,
    Wait,
    Workers,
    print_json,
    print_table,
)
from orchestrator.cli.spec_flags import takes_sweep
from orchestrator.methods import BASE, code_width
from orchestrator.text import count, describe_row, duration, json_safe, printable

if TYPE_CHECKING:
    from orchestrator.spec import SweepSpec
    from orchestrator.store.manifest import Manifest

_SHOWN_PER_TABLE = 30
_SHOWN_PROBLEMS = 10
_SHOWN_TASKS = 4
_FIGURES = {
    "bits/weight": ("stored", ""),
    "size MB": ("size", ""),
    "of original": ("share", ".0%"),
    "perplexity": ("perplexity", ".3f"),
    "KL": ("kl_divergence", ".4g"),
    "accuracy": ("accuracy", ".4f"),
    "replies agree": ("answer_agreement", ".0%"),
    "WER": ("wer", ".4f"),
    "ms/step": ("time_ms", ".2f"),
}


@takes_sweep
def run(
    sweep: "SweepSpec",
    results: Results = DEFAULT_RESULTS,
    address: Address = None,
    workers: Workers = None,
    force: Annotated[bool, typer.Option("--force", help="Measure stored trials again.")] = False,
    only: Only = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run without Ray, for a debugger.")
    ] = False,
    wait: Wait = False,
    json: Json = False,
) -> None:
    """Run the trials of a sweep that are not stored yet, and write the reports."""
    from orchestrator.query.runs import rows_of
    from orchestrator.run import RunOptions, execute
    from orchestrator.store.schema import LIGHT_COLUMNS

    manifest = execute(sweep, RunOptions(results, address, workers, force, only, in_process, wait))
    rows = sorted(rows_of(results, manifest, [*LIGHT_COLUMNS, "settings"])[0], key=_rank)
    if json:
        light = [json_safe({name: row[name] for name in LIGHT_COLUMNS}) for row in rows]
        print_json({"run_id": manifest.run_id, "sweep": manifest.sweep, "rows": light})
    else:
        _print_closing(results, manifest, rows)
    if any(row.status == "failed" for row in manifest.rows):
        raise typer.Exit(1)


def _rank(row: dict[str, Any]) -> tuple[Any, ...]:
    """Sorts the best rows first. Only `ok` rows are sorted by their scores."""
    loss = row["wer"] if row["kl_divergence"] is None else row["kl_divergence"]
    ranked = row["status"] == "ok" and loss is not None
    return (
        row["model"],
        row["dataset"],
        row["method"] != BASE,
        not ranked,
        loss if ranked else 0,
        row["method"],
    )


def _print_closing(results: str, manifest: "Manifest", rows: list[dict[str, Any]]) -> None:

    tables: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in rows:
        if row["status"] in ("ok", "collapsed"):
            tables.setdefault((row["model"], row["dataset"], row["device_name"]), []).append(row)
    for (model, dataset, device), measured in tables.items():
        print(printable(f"{model} on {dataset} ({device})").join("\n\n"))
        _print_rows(measured)
        _print_notes(measured[:_SHOWN_PER_TABLE])
    problems = [row for row in rows if row["status"] in ("failed", "skipped")]
    print(end="\n" if problems else "")
    for row in sorted(problems, key=lambda row: row["status"])[:_SHOWN_PROBLEMS]:
        print(printable(f"{row['status']}: {describe_row(row)}: {(row['error'] or '').strip()[:400]}"))
    if problems:
        print(f"`quantsweep status {manifest.run_id}` lists every trial with its log.")
    tally = Counter(row.status for row in manifest.rows)
    statuses = ", ".join(f"{number:,} {status}" for status, number in tally.most_common())
    reused = sum(row["run_id"] != manifest.run_id or row["reused_from"] is not None for row in rows)
    took = ((manifest.finished_at or manifest.started_at) - manifest.started_at).total_seconds()
    print(
        f"\n{count(len(manifest.rows), 'trial')} in {duration(took)}: "
        f"{statuses}; {reused:,} reused. "
        f"Reports are in {os.path.join(results, 'reports')}"
    )


def _print_rows(rows: list[dict[str, Any]]) -> None:
    from orchestrator.query.labels import bits_text, size_text
    from orchestrator.query.runtimes import runtimes_of
    from orchestrator.query.sizes import older_sizes, share_of_original, shipped_size
    from orchestrator.report.details import task_headings, task_scores, task_text

    shown = [
        row
        | {"stored": bits_text(row), "size": size_text(shipped_size(row)), "share": share_of_original(row)}
        for row in rows[:_SHOWN_PER_TABLE]
    ]
    tasks = task_headings(shown)[:_SHOWN_TASKS]
    runtimes = ["runs on"] if any(row["runs_on"] for row in shown) else []
    figures = {title: how for title, how in _FIGURES.items() if any(row[how[0]] is not None for row in shown)}
    if any(row["clip"] for row in shown):
        figures = {"clip": ("clip", "g"), **figures}
    cells = [
        [
            *(row["method"], row["params"], code_width(row)),
            *(None if row[name] is None else format(row[name], style) for name, style in figures.values()),
            *(task_text(task_scores(row).get(heading)) for heading in tasks),
            *(", ".join(runtimes_of(row)) for _ in runtimes),
            row["status"],
        ]
        for row in shown
    ]
    print_table(
        ["method", "params", "bits", *figures, *tasks, *runtimes, "status"],
        cells,
        right=["bits", *figures, *tasks],
    )
    if older := older_sizes(shown):
        print(older)
    if len(rows) > len(shown):
        print(f"and {len(rows) - len(shown):,} more, in the reports")


def _print_notes(rows: list[dict[str, Any]]) -> None:
    """Prints each note once, with the trials that it is about."""
    from orchestrator.report.captions import names, row_notes

    noted: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        for note in row_notes(row):
            noted.setdefault(note, []).append(row)
    for note, about in noted.items():
        print(printable(f"note on {names(about, 4)}: {note}"))
