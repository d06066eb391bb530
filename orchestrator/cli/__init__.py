"""The `quantsweep` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.cli import (
    authoring,
    auto,
    compact,
    doctor,
    export,
    functions,
    nightly,
    plan,
    publish,
    results,
    run,
    schedule,
    status,
    verify,
)
from orchestrator.redact import redact
from quant.errors import FaultyExportError, QuantsweepError

_NIGHTLY = "Guard it nightly"
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Pick a quantization": (auto.auto, results.best, export.export, verify.verify, publish.publish),
    "Write and run a sweep": (
        authoring.init,
        plan.plan,
        run.run,
        status.status,
        doctor.doctor,
        authoring.schema,
        functions.functions,
    ),
    _NIGHTLY: (nightly.nightly, nightly.compare, nightly.accept),
    "Keep results": (results.report, results.merge, results.import_, compact.compact),
}
"""The commands under their headings, in the order of the help."""


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"quantsweep {version('quantsweep')}")
        raise typer.Exit


def build_app() -> typer.Typer:
    """The typer application with all of its commands."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        """Sweep quantization methods over models on Ray, and find out which one to ship."""

    for heading, commands in _COMMANDS.items():
        for command in commands:
            app.command(command.__name__.rstrip("_"), rich_help_panel=heading)(command)
    app.add_typer(schedule.app, name="schedule", rich_help_panel=_NIGHTLY)
    return app


def main(args: list[str] | None = None) -> None:
    """Runs a command and exits: 0 done, 1 a trial failed, 2 bad input, 3 a check is missed, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels must not end a command in an ASCII locale
    try:
        build_app()(args, prog_name="quantsweep")
    except QuantsweepError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(verify.FAULTY if isinstance(error, FaultyExportError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
