"""`report`, `import`, `merge` and `best`: the commands that work on stored rows alone."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Json, Results, print_json, runtime_names
from orchestrator.text import count, printable
from quant.targets.registry import RUNTIME_CHOICES


def report(results: Results = DEFAULT_RESULTS, as_json: Json = False) -> None:
    """Write the markdown, TSV and HTML reports again from the stored rows."""
    from orchestrator.report import write_reports
    from orchestrator.store.reader import require_results

    require_results(results)
    files = write_reports(results)
    if as_json:
        print_json(files)
    else:
        print(f"Wrote {len(files)} files. Start at {files[-1]}")


def import_(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Tables with the twelve columns: TSV, CSV or markdown."),
    ],
    results: Results = DEFAULT_RESULTS,
    as_json: Json = False,
) -> None:
    """Keep result tables from elsewhere beside the measured ones."""
    from orchestrator.importer import import_tables
    from orchestrator.report import write_reports

    outcomes = import_tables(files, results)
    index = write_reports(results, {model for outcome in outcomes for model in outcome.models})[-1]
    if as_json:
        print_json([asdict(outcome) for outcome in outcomes])
        return
    for outcome in outcomes:
        if not outcome.added:
            print(f"{outcome.file}: already imported as {outcome.name}")
        else:
            renamed = "" if outcome.name == Path(outcome.file).name else f", as {outcome.name}"
            print(f"{outcome.file}: {count(outcome.rows, 'row')}, {outcome.collapsed} collapsed{renamed}")
    added = [outcome for outcome in outcomes if outcome.added]
    rows, collapsed = sum(outcome.rows for outcome in added), sum(outcome.collapsed for outcome in added)
    print(f"Added {count(rows, 'row')}, {collapsed} of them collapsed. Reports start at {index}")


def merge(
    sources: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Other folders or buckets, which are only read.")
    ],
    results: Results = DEFAULT_RESULTS,
    as_json: Json = False,
) -> None:
    """Add the rows, runs, logs and baselines of other folders or buckets to these results."""
    from orchestrator.merge import merge_results
    from orchestrator.report import write_reports
    from orchestrator.store.location import locate

    outcomes = merge_results(sources, results)
    if (
        any(each.rows or each.files for each in outcomes)
        or not (locate(results) / "reports" / "index.html").exists()
    ):
        write_reports(results)
    if as_json:
        print_json([asdict(each) for each in outcomes])
    else:
        for each in outcomes:
            added = f"added {count(each.rows, 'row')} and {count(each.files, 'other file')}"
            print(f"{each.source}: {added}; {count(each.known_rows, 'row')} already here")
            for line in [*each.notes, *(f"Not reconciled: {text}" for text in each.unreconciled)]:
                print(f"  {printable(line)}")
    if any(each.unreconciled for each in outcomes):
        raise typer.Exit(1)


def best(
    model: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Needed where there are several.")
    ] = None,
    max_size_mb: Annotated[float | None, typer.Option(help="The best quality within this file size.")] = None,
    max_bits: Annotated[
        float | None, typer.Option(help="The best quality within these stored bits per weight.")
    ] = None,
    max_kl: Annotated[float | None, typer.Option(help="The smallest model within this KL.")] = None,
    max_wer: Annotated[float | None, typer.Option(help="Speech: the smallest model within this WER.")] = None,
    min_accuracy: Annotated[
        float | None, typer.Option(help="Imported rows: the smallest with this accuracy.")
    ] = None,
    runtime: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="RUNTIME",
            autocompletion=runtime_names,
            help=f"Only what {RUNTIME_CHOICES} loads.",
        ),
    ] = None,
    dataset: Annotated[str | None, typer.Option(metavar="LABEL", help="Default: an answer for each.")] = None,
    setting: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Another setting than the newest, an imported file, or `imported`."
        ),
    ] = None,
    results: Results = DEFAULT_RESULTS,
    as_json: Json = False,
) -> None:
    """Name the trial to ship, with its spec entry, its ties and the Pareto front."""
    from orchestrator.choice.goal import Goal
    from orchestrator.query.best import find_rankings, pick_each
    from orchestrator.query.runtimes import runtime_name
    from orchestrator.report.answer import as_data, as_text

    runtime = "" if runtime is None else runtime_name(runtime)
    goal = Goal(runtime, max_size_mb, max_kl, max_bits, max_wer, min_accuracy)
    picks, refusals = pick_each(find_rankings(results, model, dataset, setting), goal)
    for refusal in refusals:
        typer.echo(refusal, err=True)
    if as_json:
        print_json([as_data(pick, results) for pick in picks])
    else:
        print("\n\n\n".join(as_text(pick, results) for pick in picks))
