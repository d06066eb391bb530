"""Reads an export's files back, to tell whether they are whole and have the size that was promised."""

from pathlib import Path

from safetensors import SafetensorError

from quant.errors import FaultyExportError, InputError
from quant.export.card import CardFacts
from quant.export.receipt import Checksum, Receipt, exports_in, file_names, is_editable, write_receipt
from quant.models import files
from quant.targets.container import Container
from quant.targets.registry import CONTAINERS

_CARD_SLACK = 1e-4  # a card gives five digits


def seal(folder: Path, receipt: Receipt) -> None:
    """Reads back what has just been written, and leaves the receipt with its checksums."""
    receipt = receipt.model_copy(
        update={"files": {name: Checksum.of(folder / name) for name in file_names(folder)}}
    )
    if faults := [*_structure_faults(folder, receipt.format), *_size_faults(receipt)]:
        raise FaultyExportError(f"the export was read back and discarded. {' '.join(faults)}")
    write_receipt(folder, receipt)


def receipt_faults(folder: Path, receipt: Receipt) -> list[str]:
    """A sentence for each way in which the folder is not what its receipt says."""
    faults = [
        fault
        for name, wanted in receipt.files.items()
        if not is_editable(name) and (fault := difference(folder, name, wanted))
    ]
    faults += [f"{name} was added, and changes what is loaded." for name in intruders(folder, receipt)]
    for member in receipt.members:
        faults += [f"{member.name}: {fault}" for fault in _size_faults(member)]
    return faults if receipt.members else faults + _size_faults(receipt)


def difference(folder: Path, name: str, wanted: Checksum) -> str | None:
    """Says how a file differs from its checksum, if it does."""
    try:
        if (size := (folder / name).stat().st_size) != wanted.size:
            return f"{name} has {size:,} bytes, and was written with {wanted.size:,}."
        return None if Checksum.of(folder / name) == wanted else f"{name} has changed since it was written."
    except FileNotFoundError:
        return f"{name} is missing."
    except OSError as error:
        return f"{name} cannot be read: {error.strerror or error}."


def intruders(folder: Path, receipt: Receipt) -> list[str]:
    """The files that are no part of the export, and that a runtime would read with it."""
    if CONTAINERS[receipt.format].single_file:
        return []
    read = {
        path.relative_to(folder).as_posix()
        for place, _ in exports_in(folder, receipt)
        for path in (*place.glob("*"), *place.glob(f"{files.MORE_TEMPLATES}/*"))
        if is_read_by_transformers(path.relative_to(place).as_posix())
    }
    return sorted(read - receipt.files.keys())


def is_read_by_transformers(name: str) -> bool:
    return files.matches(name, (*files.TOKENIZER, *files.TEMPLATES, *files.WEIGHTS, files.ADAPTER_CONFIG))


def card_faults(folder: Path, card: CardFacts) -> list[str]:
    """What can be told of an export that has no receipt."""
    faults = _structure_faults(folder, card.format)
    if not faults and card.file_size_mb and CONTAINERS[card.format].runtimes:  # else it may be another's size
        container = CONTAINERS[card.format].load()
        size = sum(path.stat().st_size for path in container.weight_files(folder)) / 1e6
        if abs(size / card.file_size_mb - 1) > max(container.slack, _CARD_SLACK):
            faults.append(f"Its weights take {size:.5g} MB, and its card says {card.file_size_mb:.5g}.")
    return faults


def _size_faults(receipt: Receipt) -> list[str]:
    size, faults = sum(receipt.files[name].size for name in receipt.weights), []
    slack = CONTAINERS[receipt.format].load().slack
    if not receipt.weights:
        faults.append("Its receipt lists no weights.")
    elif receipt.row_bytes is not None and abs(size - receipt.row_bytes) > slack * size:
        faults.append(
            f"Its weights take {size:,} bytes, and its row says {receipt.row_bytes:,}; "
            "`quantsweep run SPEC --force` measures it again."
        )
    if receipt.limit_bytes is not None and size > receipt.limit_bytes:
        faults.append(f"Its weights take {size:,} bytes, over the limit of {receipt.limit_bytes:,}.")
    return faults


def _structure_faults(folder: Path, format: str) -> list[str]:
    container = CONTAINERS[format].load()
    faults = [f"{name} is missing." for name in container.needed if not (folder / name).is_file()]
    try:
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", *container.needed):
            files.read_json(folder / name)
        weights = container.weight_files(folder)
    except InputError as error:
        return [*faults, f"It is damaged: {error}."]
    faults += filter(None, (_damage(container, path) for path in weights))
    return faults if weights else [*faults, "Its weights are missing."]


def _damage(container: Container, path: Path) -> str | None:
    try:
        return container.damage(path)
    except FileNotFoundError:
        return f"{path.name} is missing."
    except (OSError, SafetensorError, ValueError, IndexError, KeyError, OverflowError):
        return f"{path.name} is damaged or incomplete."
