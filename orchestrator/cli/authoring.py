"""`quantsweep init` and `quantsweep schema`, which help to write a spec."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import print_json
from orchestrator.cli.spec_flags import DEFAULT_DATA
from orchestrator.text import printable


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="It must not exist yet.")] = Path("sweep.yaml"),
    model: Annotated[
        str, typer.Option("--model", metavar="MODEL", help="A Hub id, a preset or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M",
    data: Annotated[
        str, typer.Option("--data", "--dataset", metavar="DATA", help="A file, a Hub id or a preset.")
    ] = DEFAULT_DATA,
) -> None:
    """Write a commented starter spec."""
    from orchestrator.spec.starter import write_starter

    write_starter(file, model, data)
    print(printable(f"Wrote {file}. Edit it, or run it as it is: quantsweep run {shlex.quote(str(file))}"))


def schema() -> None:
    """Print the JSON Schema of a spec, for your editor."""
    from orchestrator.spec.json_schema import spec_schema

    print_json(spec_schema())
