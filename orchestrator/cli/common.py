"""Options and output that the commands share."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from orchestrator.methods import Runtime
from orchestrator.text import printable

DEFAULT_RESULTS = "results"


def _checked_results(given: str) -> str:
    if "_QUANTSWEEP_COMPLETE" in os.environ:  # a shell asks at each Tab, and the store is slow to import
        return given
    from orchestrator.store.location import locate

    return str(locate(given))


Results = Annotated[
    str,
    typer.Option(
        "--results",
        metavar="DIR",
        parser=_checked_results,
        help="The results folder, or an s3:// or gs:// URL.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Spec = Annotated[Path, typer.Argument(metavar="SPEC", help="A sweep spec in YAML or JSON.")]
Only = Annotated[
    str | None,
    typer.Option("--only", metavar="FIELD=VALUE,...", help="Only the trials that match: method=woq,bits=4."),
]
Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="Join this Ray cluster, or `auto`. Default: RAY_ADDRESS, else a private Ray on this machine.",
    ),
]
Workers = Annotated[
    int | None, typer.Option("--workers", min=1, max=4096, metavar="N", help="Use at most N workers.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for nodes if the cluster has none that fit.")]


def runtime_names() -> list[str]:
    """What a shell completes `--for` to."""
    return list(get_args(Runtime))


def say(text: str) -> None:
    """Prints progress or a warning on standard error."""
    print(printable(text), file=sys.stderr)


def print_json(value: Any) -> None:
    """Prints data on standard output."""
    print(json.dumps(value, indent=2, ensure_ascii=False, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], right: Collection[str] = ()) -> None:
    """Prints a plain table. Each cell is printed as text on one line, and None leaves it empty."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    sides = ["right" if header in right else "left" for header in headers]
    print(tabulate(cells, headers, disable_numparse=True, colalign=sides if cells else None))
