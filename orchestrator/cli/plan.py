"""`quantsweep plan`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Json, Only, Results, print_json, print_table
from orchestrator.cli.spec_flags import takes_sweep
from orchestrator.text import count, duration, printable
from quant.errors import DeviceError

if TYPE_CHECKING:
    from orchestrator.planning.dry_run import PlannedTrial
    from orchestrator.spec import SweepSpec


@takes_sweep
def plan(
    sweep: "SweepSpec",
    results: Results = DEFAULT_RESULTS,
    device: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="Assume this device.")] = None,
    only: Only = None,
    json: Json = False,
) -> None:
    """Show what a sweep would run, what is stored, and the likely time. Starts no Ray."""
    from orchestrator.planning.dry_run import dry_run

    found = dry_run(sweep, results, device, only)
    stored = sum(planned.reused for planned in found.trials)
    unknown = sum(planned.seconds is None for planned in found.trials)
    seconds = sum(planned.seconds or 0 for planned in found.trials)
    to_run = len(found.trials) - stored
    known = not to_run or unknown < to_run
    gpu_hours = seconds * (sweep.resources.gpus or 1) / 3600 if found.device == "cuda" and known else None
    if json:
        summary = {"sweep": sweep.name, "device": found.device, "device_names": found.device_names}
        counts = {"planned": len(found.trials), "stored": stored, "to_run": to_run, "not_estimated": unknown}
        times = {"worker_seconds": seconds if known else None, "gpu_hours": gpu_hours}
        said = {"notes": found.notes, "warnings": found.warnings, "refusal": found.refusal}
        listed = {"trials": list(map(_entry, found.trials))}
        print_json(summary | {"assumed": found.assumed} | counts | times | said | listed)
        return _refuse(found.refusal)
    print_table(
        ["model", "dataset", "method", "bits", "trials", "stored", "to run", "time"],
        _groups(found.trials),
        right=["trials", "stored", "to run", "time"],
    )
    print()
    print(
        printable(f"{sweep.name}: {count(len(found.trials), 'trial')}, {stored:,} stored, {to_run:,} to run.")
    )
    if to_run and known:
        hours = f", or {gpu_hours:,.2f} GPU-hours" if gpu_hours is not None else ""
        rest = f", and {count(unknown, 'trial')} of models with no stored row" if unknown else ""
        print(f"Likely time: {duration(seconds)} on one worker{hours}{rest}.")
    elif to_run:
        print(
            "No stored row gives a time estimate yet; `quantsweep run` with `--only method=base` stores one."
        )
    if to_run and sweep.search:
        print("The search scores only its finalists in full, so it should take a part of that time.")
    names = ", ".join(found.device_names) or "no such device is known"
    print(f"A plan cannot see the cluster. It assumes {found.assumed}: {found.device} ({names}).")
    for line in [*found.notes, *(f"warning: {warning}" for warning in found.warnings)]:
        print(printable(line))
    return _refuse(found.refusal)


def _refuse(refusal: str | None) -> None:
    if refusal:
        raise DeviceError(refusal)


def _entry(planned: "PlannedTrial") -> dict[str, Any]:
    trial = planned.trial
    return {
        "trial_id": trial.trial_id,
        "model": trial.model.name,
        "dataset": trial.dataset.name,
        "method": trial.method.label,
        "params": trial.params_label,
        "bits": trial.nominal_bits,
        "clip": trial.method.clip,
        "stored": planned.reused,
        "seconds": planned.seconds,
    }


def _groups(trials: "list[PlannedTrial]") -> list[list[Any]]:

    groups: dict[tuple[str, str, str], list[PlannedTrial]] = defaultdict(list)
    for planned in trials:
        groups[planned.trial.model.name, planned.trial.dataset.name, planned.trial.method.method].append(
            planned
        )
    rows = []
    for labels, group in groups.items():
        bits = sorted({each.trial.nominal_bits or each.trial.method.target_bits or 0 for each in group})
        stored = sum(each.reused for each in group)
        seconds = sum(each.seconds or 0 for each in group)
        time = "?" if any(each.seconds is None for each in group) else duration(seconds) if seconds else None
        rows.append([*labels, " ".join(map(str, bits)), len(group), stored, len(group) - stored, time])
    return rows
