"""`nightly`, `compare` and `accept`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Address, Json, Results, Spec, Wait, Workers, print_json
from quant.errors import QuantsweepError

if TYPE_CHECKING:
    from orchestrator.nightly.night import Night
    from orchestrator.store.manifest import Manifest

Sweep = Annotated[str | None, typer.Option(metavar="NAME", help="Look only at this sweep's runs.")]


def nightly(
    spec: Spec,
    results: Results = DEFAULT_RESULTS,
    address: Address = None,
    workers: Workers = None,
    wait: Wait = False,
    in_process: Annotated[bool, typer.Option("--in-process", help="Run the trials without Ray.")] = False,
    as_json: Json = False,
) -> None:
    """Measure a sweep afresh and compare it with its baseline. Exits 3 on a regression."""
    from orchestrator.nightly.night import run_night
    from orchestrator.nightly.webhook import notify
    from orchestrator.options import RunOptions
    from orchestrator.spec import SweepSpec

    options = RunOptions(results=results, address=address, workers=workers, wait=wait, in_process=in_process)
    try:
        night = run_night(SweepSpec.from_file(spec), options)
    except KeyboardInterrupt:
        notify(f"The nightly run of {spec.name} was interrupted. Start it again to continue.")
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, QuantsweepError) else repr(error)
        notify(f"The nightly run of {spec.name} stopped with an error", cause.splitlines())
        raise
    if night is None:
        typer.echo(f"Another nightly run of {spec.name} is at work in {results}; stepping aside.", err=True)
        if as_json:
            print_json({"stepped_aside": True})
        return
    if night.exit_code:
        found = night.comparison
        regressions = [change.text for change in found.regressions] if found else []
        notify(
            night.headline,
            [*regressions, *night.failures, *(found.differences + found.warnings if found else [])],
        )
    _show(night, results, as_json)
    raise typer.Exit(night.exit_code)


def compare(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN_A] [RUN_B]", help="Default: the baseline, or the run before, and `latest`."
        ),
    ] = None,
    sweep: Sweep = None,
    everything: Annotated[bool, typer.Option("--all", help="List changes within tolerance too.")] = False,
    results: Results = DEFAULT_RESULTS,
    as_json: Json = False,
) -> None:
    """List what changed between two runs. Exits 3 on a regression."""
    from orchestrator.nightly.baseline import runs_to_compare
    from orchestrator.query.compare import compare_runs

    manifests = _manifests(results)
    comparison = compare_runs(results, manifests, *runs_to_compare(results, manifests, runs or [], sweep))
    if as_json:
        print_json(comparison.as_data())
    else:
        print(f"{comparison.headline}\n\n{comparison.details(everything)}")
    if comparison.before == comparison.after:
        typer.echo("note: this run is its own baseline; name two runs to compare others", err=True)
    if not comparison.matched and comparison.rounded_logits:
        raise QuantsweepError("only one of the two runs was scored on 16-bit logits, so nothing was compared")
    if not comparison.matched:
        raise QuantsweepError("the two runs have no trial in common, so nothing was compared")
    raise typer.Exit(3 if comparison.regressions else 0)


def accept(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's id, the start or end of one, or `latest`.")
    ],
    sweep: Sweep = None,
    results: Results = DEFAULT_RESULTS,
) -> None:
    """Make a run the baseline that its sweep's nights are compared with."""
    from orchestrator.nightly import baseline
    from orchestrator.query.runs import find_run
    from orchestrator.report import write_reports

    manifests = _manifests(results)
    chosen = find_run(manifests, run, sweep)
    before = baseline.accept(results, chosen)
    write_reports(results)
    print(
        f"The baseline of {chosen.sweep} is now {chosen.run_id}" + (f"; it was {before}." if before else ".")
    )
    if failed := sum(row.status == "failed" for row in chosen.rows):
        typer.echo(f"warning: {failed} of its trials failed, so their scores are not watched", err=True)
    if rounded := baseline.rounded_rows(results, chosen):
        typer.echo(
            f"warning: {rounded} of its trials were scored on 16-bit logits, so each night will ask for a "
            "newer baseline",
            err=True,
        )
    old = next((manifest.rows for manifest in manifests if manifest.run_id == before), [])
    if dropped := {row.trial_key for row in old} - {row.trial_key for row in chosen.rows}:
        typer.echo(f"warning: it lacks {len(dropped)} of the old baseline's trials", err=True)


def _manifests(results: Path) -> list["Manifest"]:
    from orchestrator.store import read_manifests
    from orchestrator.store.reader import require_results

    require_results(results)
    return read_manifests(results)


def _show(night: "Night", results: Path, as_json: bool) -> None:
    comparison = night.comparison
    if as_json:
        facts = {"run_id": night.run.run_id, "sweep": night.run.sweep, "is_baseline": night.is_baseline}
        print_json({**facts, "failures": night.failures, "comparison": comparison and comparison.as_data()})
        return
    print(night.headline)
    if comparison:
        print(f"\n{comparison.details()}")
    if night.failures:
        print("\n  ".join(["\nFailed:", *night.failures]))
    if comparison and (comparison.regressions or comparison.only_after or comparison.warnings):
        where = [] if results == DEFAULT_RESULTS else ["--results", str(results)]
        print(f"\nTo accept this run: {shlex.join(['quantsweep', 'accept', night.run.run_id, *where])}")
