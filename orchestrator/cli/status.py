"""`quantsweep status`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Json, Results, print_json, print_table
from orchestrator.text import describe_row, duration, printable

if TYPE_CHECKING:
    from orchestrator.query.status import RunStatus

_SHOWN_FAILURES = 10


def status(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id, its start or end, or `last`: list its trials."),
    ] = None,
    results: Results = DEFAULT_RESULTS,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many past runs to show.")] = 10,
    json: Json = False,
) -> None:
    """Show running and past runs: counts, time left, failures and logs."""
    from orchestrator.query.status import run_statuses

    runs = run_statuses(results, run, last)
    if json:
        for row in (row for each in runs for row in each.trials):
            row.pop("settings", None)  # they are bulky, and were read only to name the trial
        print_json(
            [
                dataclasses.asdict(each) | {"running": [task.model_dump() for task in each.running]}
                for each in runs
            ]
        )
        return
    headers = ["run", "sweep", "state", "started", "done", "failed", "time"]
    print_table(headers, map(_summary, runs), right=["done", "failed"])
    for each in runs:
        if each.state == "running" or each is runs[-1]:
            _print_details(each, every_trial=run is not None)


def _summary(run: "RunStatus") -> list[object]:

    time = f"{duration(run.seconds_left)} left" if run.seconds_left else None
    if run.finished_at:
        time = duration((run.finished_at - run.started_at).total_seconds())
    started = f"{run.started_at.astimezone():%Y-%m-%d %H:%M}"
    done = f"{sum(run.counts.values())}/{run.planned}"
    return [run.run_id, run.sweep, run.state, started, done, run.counts.get("failed", 0), time]


def _print_details(run: "RunStatus", every_trial: bool) -> None:

    counts = ", ".join(f"{number:,} {status}" for status, number in sorted(run.counts.items())) or "no rows"
    print(f"\n{run.run_id}: {counts}. Log: {run.log}")
    if run.error:
        print(f"It ended with: {printable(run.error)}")
    if run.state in ("killed", "interrupted"):
        print("The same command runs the missing trials.")
    if run.running:
        print()
        tasks = [
            [
                task.trial,
                task.call,
                task.progress,
                duration(task.seconds),
                task.node,
                task.gpu_id,
                task.pid,
                task.log,
            ]
            for task in run.running
        ]
        print_table(
            ["running", "job", "phase", "for", "node", "GPU", "pid", "its worker's output"],
            tasks,
            right=["for"],
        )
    if every_trial and run.trials:
        print()
        trials = [
            [describe_row(row), row["trial_id"], row["status"], row["node"], row["log"]] for row in run.trials
        ]
        print_table(["trial", "id", "status", "node", "log"], trials)
        _print_times(run)
    failures = [row for row in run.trials if row["status"] == "failed"]
    shown = failures if every_trial else failures[:_SHOWN_FAILURES]
    for row in shown:
        print(f"\nfailed: {describe_row(row)}\n  {printable((row['error'] or '').strip())}")
        print(f"  log: {row['log'] or run.log}")
    if len(failures) > len(shown):
        print(f"\nand {len(failures) - len(shown):,} more: `quantsweep status {run.run_id}` lists all")


def _print_times(run: "RunStatus") -> None:
    """Prints where each trial's time went, in phases that do not overlap."""

    phases = ["load", "reference", "calibration", "quantize", "tune", "eval", "probe"]
    lines = []
    for row in run.trials:
        seconds = {phase: row[f"{phase}_s"] for phase in phases}
        if seconds["quantize"] is not None:  # the column includes calibration and tuning
            seconds["quantize"] = max(
                0.0, seconds["quantize"] - (seconds["calibration"] or 0) - (seconds["tune"] or 0)
            )
        if any(value is not None for value in seconds.values()):
            times = [
                None if value is None else duration(value) for value in (*seconds.values(), row["trial_s"])
            ]
            lines.append([describe_row(row) + (" (streamed)" if row["streamed"] else ""), *times])
    if lines:
        print()
        print_table(["time of", *phases, "in all"], lines, right=[*phases, "in all"])
