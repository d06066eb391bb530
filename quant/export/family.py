"""Joins several exports of one model into a family: one folder, with one card and one receipt.

Exports that are single files lie side by side, and each of the others gets a subfolder, which is a whole export.
All have their distinct names. The card says what the model is and how to load it, and the caller adds the rest:

    receipt = gather(staging, exports)
    append_section(staging, ...)  # and write any other file, such as a chart
    receipt = record(staging, receipt, CARD, "chart.svg")

`receipt_faults`, `make_way`, `verify` and `publish` take a family as they take one export.
`exports_in` gives the folder and the receipt of each member, and `export_path` of those two is what is served.
"""

import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from quant.errors import FaultyExportError, InputError
from quant.export.card import family_card
from quant.export.receipt import CARD, Checksum, Receipt, file_names, read_receipt, write_receipt
from quant.targets.container import MODELFILE
from quant.targets.registry import CONTAINERS


def gather(folder: Path, exports: Sequence[Path]) -> Receipt:
    """Moves finished exports of one model and format into a folder, and removes their own folders.

    Those may lie inside `folder`, and need not have been written under their distinct names. The receipt that is
    written and returned has a member for each, in their order, which keeps all that its own receipt said, such as
    its `limit_bytes`. Where two have the same name, the later one's gets a number.
    """
    given = list(map(_receipt, exports))
    if len({(each.format, each.source) for each in given}) != 1:
        raise InputError("a family's exports must be of one model, and in one format")
    folder.mkdir(parents=True, exist_ok=True)
    single_file = CONTAINERS[given[0].format].single_file
    members, files, cards = list[Receipt](), dict[str, Checksum](), list[str]()
    for export, receipt in zip(exports, given, strict=True):
        name = _unused(str(receipt.name), [each.name for each in members])
        receipt = receipt.model_copy(update={"name": name})
        card = (export / CARD).read_text(encoding="utf-8")
        if single_file:
            old = receipt.weights[0]
            receipt = _move_file(export, receipt, folder)
            card = card.replace(f"-f {MODELFILE}", f"-f {name}.{MODELFILE}")
            card = card.replace(old, receipt.weights[0])
            files |= receipt.files
        else:
            write_receipt(export, receipt)
            shutil.move(export, folder / name)
            files |= {f"{name}/{each}": checksum for each, checksum in receipt.files.items()}
        members.append(receipt)
        cards.append(card)
    (folder / CARD).write_text(family_card(cards[len(cards) // 2], members), encoding="utf-8")
    family = Receipt(format=given[0].format, source=given[0].source, files=files, members=members)
    return record(folder, family, *(name for name in file_names(folder) if name not in files))


def record(folder: Path, receipt: Receipt, *names: str) -> Receipt:
    """Writes the receipt of an export or a family, with the present checksums of these new or changed files."""
    files = receipt.files | {name: Checksum.of(folder / name) for name in names}
    write_receipt(folder, receipt := receipt.model_copy(update={"files": files}))
    return receipt


def _receipt(export: Path) -> Receipt:
    if (receipt := read_receipt(export)) is None or receipt.name is None:
        raise FaultyExportError(f"{export} holds no export of a trial")
    return receipt


def _unused(name: str, taken: Collection[str | None]) -> str:
    """The number goes before the last part, which runtimes read."""
    names = (re.sub(r"(?=-[^-]*$)", f"-{number}", name) for number in range(2, len(taken) + 2))
    return next(each for each in (name, *names) if each not in taken)


def _move_file(export: Path, receipt: Receipt, folder: Path) -> Receipt:
    """Returns the receipt of the weights and the Modelfile. The other files, such as the licence, are the family's."""
    (old,) = receipt.weights
    new = f"{receipt.name}{Path(old).suffix}"
    files = {new: receipt.files[old]}
    shutil.move(export / old, folder / new)
    for name in receipt.files.keys() - {old, CARD, MODELFILE}:
        shutil.move(export / name, folder / name)
    if MODELFILE in receipt.files:
        own = folder / f"{receipt.name}.{MODELFILE}"
        own.write_text((export / MODELFILE).read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
        files[own.name] = Checksum.of(own)
    shutil.rmtree(export)
    return receipt.model_copy(update={"files": files})
