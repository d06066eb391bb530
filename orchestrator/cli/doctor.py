"""`quantsweep doctor`."""

from typing import Annotated

import typer

from orchestrator.cli.common import Address, Json, print_json, say
from quant.errors import InputError

FAILED, INCOMPLETE = 3, 1


def doctor(
    address: Address = None,
    timeout: Annotated[
        int,
        typer.Option(min=1, max=86400, metavar="SECONDS", help="A check that takes longer counts as hung."),
    ] = 180,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Check one device without Ray, and with no timeout.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check each GPU, the kernels, memory, disk and the runtimes, and print a report to pass on."""
    if in_process and address:
        raise InputError("--in-process checks this machine: leave out --address")
    from orchestrator.doctor import examine
    from orchestrator.doctor.findings import Finding, Report
    from orchestrator.options import RunOptions

    report = Report()
    try:
        options = RunOptions(address=address, in_process=in_process, session=examine.SESSION)
        examine.examine(report, options, timeout, say)
    except KeyboardInterrupt:
        report.add("the report", Finding("the rest", "unchecked", "it was interrupted"))
        raise
    finally:
        if report.places and as_json:
            print_json(report.as_json())
        elif report.places:
            print(report)
    counts = report.counts
    raise typer.Exit(FAILED if counts["failed"] else INCOMPLETE if counts["unchecked"] else 0)
