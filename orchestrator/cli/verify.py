"""`quantsweep verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from orchestrator.text import count, printable
from quant.errors import FaultyExportError, InputError
from quant.targets.registry import CONTAINERS

if TYPE_CHECKING:
    from quant.export.receipt import Receipt

FAULTY = 3
Export = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `auto` or `export` wrote.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


class Findings(NamedTuple):
    """Whole sentences on an export."""

    faults: list[str]
    checked: list[str]
    """What was found to be right, and what could not be checked."""


def verify(folder: Export, trust_remote_code: TrustRemoteCode = False) -> None:
    """Check that an export is whole, and is the model that was scored."""
    if not passes(folder.expanduser(), trust_remote_code):
        raise typer.Exit(FAULTY)


def passes(folder: Path, trust_remote_code: bool) -> bool:
    """Checks a folder, and prints what was found."""
    try:
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}; give the folder of an export")
        faults, checked = _findings(folder, trust_remote_code)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror or error}") from error
    print(printable(f"{folder} {'fails' if faults else 'passes'}."))
    for sentence in faults or checked:
        print(printable(f"  {sentence}"))
    return not faults


def examine(folder: Path, receipt: "Receipt", trust_remote_code: bool) -> Findings:
    """Holds the files of an export or a family against their receipt and, if they are whole, runs them."""
    from quant.export.readback import receipt_faults
    from quant.export.receipt import exports_in, is_editable
    from quant.export.runtimes import run_export

    if faults := receipt_faults(folder, receipt):
        return Findings(faults, [])
    checked = []
    for place, export in exports_in(folder, receipt):
        name = f"{export.name}: " * bool(receipt.members)
        files = count(sum(not is_editable(each) for each in export.files), "file")
        size = sum(export.files[each].size for each in export.weights)
        whole = f"Its weights take {size:,} bytes{', as its row says' * (export.row_bytes is not None)}"
        run = run_export(place, export, trust_remote_code)
        checked += [f"{name}{whole}, and the receipt's checksums hold for {files}.", name + run.sentence]
        faults += [name + run.sentence] * run.failed
    container = CONTAINERS[receipt.format]
    if others := [each.title for each in container.runtimes if each.title != container.load().runner]:
        checked.append(f"It was not run under {' or '.join(others)}.")
    return Findings(faults, [] if faults else checked)


def _findings(folder: Path, trust_remote_code: bool) -> Findings:
    from quant.models.loading import silence_libraries

    silence_libraries()
    from quant.export.card import read_card
    from quant.export.readback import card_faults
    from quant.export.receipt import read_receipt

    try:
        receipt = read_receipt(folder)
    except FaultyExportError as error:
        return Findings([f"{error}."], [])
    if receipt:
        faults, checked = examine(folder, receipt, trust_remote_code)
        faults += [f"{each.name}: {each.warning}" for each in receipt.members if each.warning]
        return Findings([*faults, *filter(None, [receipt.warning])], checked)
    if (card := read_card(folder)) is None:
        return Findings(["It holds neither a receipt nor a model card of quantsweep's."], [])
    unchecked = (
        "It has no receipt, so their content was not checked and it was not run. A new export gets one."
    )
    return Findings(card_faults(folder, card), ["Its files are complete.", unchecked])
