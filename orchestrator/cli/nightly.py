"""`nightly`, `compare` and `accept`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Address, Json, Results, Spec, Wait, Workers, print_json
from orchestrator.redact import redact
from quant.errors import QuantsweepError

if TYPE_CHECKING:
    from orchestrator.nightly.ci import Ending
    from orchestrator.nightly.night import Night
    from orchestrator.store.manifest import Manifest

Sweep = Annotated[str | None, typer.Option(metavar="NAME", help="Look only at this sweep's runs.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the verdict as JUnit XML.")]
Summary = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the verdict as markdown.")]


def nightly(
    spec: Spec,
    results: Results = DEFAULT_RESULTS,
    address: Address = None,
    workers: Workers = None,
    wait: Wait = False,
    in_process: Annotated[bool, typer.Option("--in-process", help="Run the trials without Ray.")] = False,
    as_json: Json = False,
    junit: Junit = None,
    summary: Summary = None,
) -> None:
    """Measure a sweep afresh and compare it with its baseline. Exits 3 on a regression, or a missed gate or goal."""
    from orchestrator.dispatch.interrupts import Interrupts
    from orchestrator.nightly.ci import Ending
    from orchestrator.nightly.webhook import notify

    earlier: list[str] = []

    def alert(text: str) -> None:
        earlier.append(text)
        notify(text)
        typer.echo(f"warning: {text}", err=True)

    def announce(ending: Ending) -> None:
        """This comes before any printing, which fails once a terminal has hung up."""
        if ending.exit_code:
            notify(ending.headline, ending.lines)
        ending.sections = {**ending.sections, **({"Before this night": earlier} if earlier else {})}
        if not _write_for_ci(ending, junit, summary) and not ending.exit_code:
            ending.exit_code = 2
            notify(f"The nightly run of {spec.name} could not write its verdict for CI.")

    with Interrupts() as interrupts:
        try:
            from orchestrator.nightly.night import run_night
            from orchestrator.options import RunOptions

            options = RunOptions(
                results=results, address=address, workers=workers, wait=wait, in_process=in_process
            )
            night = run_night(spec, options, alert)
        except BaseException as error:
            with interrupts.held():
                announce(_cut_short(spec.name, f"The nightly run of {spec.name}", error))
            if isinstance(
                error, Exception
            ):  # after the webhook, since a hung night may hold the reports' lock
                from orchestrator.nightly.errors import report_error

                with suppress(QuantsweepError, OSError):  # the night's own error comes first
                    report_error(results, spec, _cause(error))
            raise
        with interrupts.held():
            if night is None:
                headline = f"Another nightly run of {spec.name} is at work in {results}; stepping aside."
                ending = Ending(spec.name, 0, headline)
            else:
                found = night.judgement
                ending = Ending(found.run.sweep, found.exit_code, night.headline, found.sections(), found)
            announce(ending)
    _show(night, ending, results, as_json)
    raise typer.Exit(ending.exit_code)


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
    junit: Junit = None,
    summary: Summary = None,
) -> None:
    """List what changed between two runs. Exits 3 on a regression, or a missed gate or goal."""
    from orchestrator.nightly.baseline import runs_to_compare
    from orchestrator.nightly.ci import Ending
    from orchestrator.nightly.judgement import judge_run
    from orchestrator.query.compare import compare_runs
    from orchestrator.query.runs import WITH_SETTINGS, rows_of

    try:
        manifests = _manifests(results)
        before, after = runs_to_compare(results, manifests, runs or [], sweep)
        comparison = compare_runs(results, manifests, before, after)
        found = judge_run(after, rows_of(results, after, WITH_SETTINGS)[0], comparison)
    except BaseException as error:
        _write_for_ci(_cut_short(sweep or "compare", "The comparison", error), junit, summary)
        raise
    headline = comparison.headline + found.other_outcomes
    ending = Ending(after.sweep, found.exit_code, headline, found.sections(everything), found)
    written = _write_for_ci(ending, junit, summary)
    if as_json:
        print_json(comparison.as_data() | found.as_data())
    else:
        print(ending.text)
    if comparison.before == comparison.after:
        typer.echo("note: this run is its own baseline; name two runs to compare others", err=True)
    if not comparison.matched and ending.exit_code == 2:
        rounded = "only one of the two runs was scored on 16-bit logits"
        cause = rounded if comparison.rounded_logits else "the two runs have no trial in common"
        raise QuantsweepError(f"{cause}, so nothing was compared")
    raise typer.Exit(ending.exit_code or (0 if written else 2))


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


def _manifests(results: str) -> list["Manifest"]:
    from orchestrator.store import read_manifests
    from orchestrator.store.reader import require_results

    require_results(results)
    return read_manifests(results)


def _cut_short(name: str, subject: str, error: BaseException) -> "Ending":
    from orchestrator.nightly.ci import Ending

    if isinstance(error, KeyboardInterrupt | SystemExit):
        return Ending(name, 130, f"{subject} was interrupted. Start it again to continue.")
    return Ending(name, 2, f"{subject} stopped with an error", {"Error": _cause(error).splitlines()})


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, QuantsweepError) else repr(error)


def _write_for_ci(ending: "Ending", junit: Path | None, summary: Path | None) -> bool:
    """Returns whether the files were written. A failure here must not hide the verdict, so it is not raised."""
    from orchestrator.nightly.ci import junit_xml, markdown_summary

    written = True
    for path, render in ((junit, junit_xml), (summary, markdown_summary)):
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render(ending), encoding="utf-8")  # in place, since CI may have made the file
        except OSError as error:
            written = False
            with suppress(OSError):
                typer.echo(redact(f"error: cannot write {path}: {error.strerror}"), err=True)
    return written


def _show(night: "Night | None", ending: "Ending", results: Results, as_json: bool) -> None:
    if night is None:
        typer.echo(ending.headline, err=True)
        if as_json:
            print_json({"stepped_aside": True})
        return
    found, run, comparison = night.judgement, night.judgement.run, night.judgement.comparison
    if as_json:
        facts = {"run_id": run.run_id, "sweep": run.sweep, "is_baseline": night.is_baseline}
        facts |= found.as_data() | {"failures": [finding.text for finding in found.failed]}
        print_json({**facts, "comparison": comparison and comparison.as_data()})
        return
    print(ending.text)
    if (
        comparison
        and found.healthy
        and (comparison.regressions or comparison.unchecked or comparison.warnings)
    ):
        where = [] if results == DEFAULT_RESULTS else ["--results", results]
        print(f"\nTo accept this run: {shlex.join(['quantsweep', 'accept', run.run_id, *where])}")
