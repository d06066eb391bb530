"""`quantsweep compact`."""

from dataclasses import asdict

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Json, Results, print_json
from orchestrator.text import count


def compact(results: Results = DEFAULT_RESULTS, as_json: Json = False) -> None:
    """Join a bucket's small objects of rows, so that plain pandas reads it faster. Run it while pandas does not."""
    from orchestrator.store.reader import require_results
    from orchestrator.store.writer import compact_rows

    require_results(results)
    done = compact_rows(results)
    if as_json:
        print_json(asdict(done))
    elif done.deleted:
        print(f"Wrote {count(done.written, 'object')} in place of {done.deleted:,} in {results}/trials.")
    elif not done.damaged:
        print(f"There is nothing to join in {results}/trials.")
    if done.damaged:
        raise typer.Exit(1)
