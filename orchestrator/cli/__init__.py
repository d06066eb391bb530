"""The `quantsweep` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.cli import export, functions, nightly, plan, results, run, schedule, status
from orchestrator.redact import redact
from quant.errors import QuantsweepError

_COMMANDS: tuple[Callable[..., None], ...] = (
    *(run.run, plan.plan, status.status, functions.functions, results.report, results.import_, results.best),
    *(nightly.nightly, nightly.compare, nightly.accept, export.export, results.merge),
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"quantsweep {version('quantsweep')}")
        raise typer.Exit


def build_app() -> typer.Typer:
    """The typer application with all of its commands."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        """Sweep quantization methods over models on Ray, and find out which one to ship."""

    for command in _COMMANDS:
        app.command(command.__name__.rstrip("_"))(command)
    app.add_typer(schedule.app, name="schedule")
    return app


def main(args: list[str] | None = None) -> None:
    """Runs a command and exits: 0 done, 1 a trial failed, 2 bad input, 3 regression, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels must not end a command in an ASCII locale
    try:
        build_app()(args, prog_name="quantsweep")
    except QuantsweepError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
