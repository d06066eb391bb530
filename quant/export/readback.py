"""Reads an export's files back, to tell whether they are whole and have the size that was promised."""

from pathlib import Path

import gguf
from safetensors import SafetensorError, safe_open

from quant.errors import FaultyExportError, InputError
from quant.export.card import CardFacts
from quant.export.receipt import (
    CARD,
    Checksum,
    Receipt,
    file_names,
    holds_weights,
    write_receipt,
)
from quant.models import files
from quant.targets.gguf.description import padded
from quant.targets.packed.manifest import MANIFEST

# A row counts one safetensors file. A large model is split over several, each with a header of its own.
_SAFETENSORS_SLACK = 1e-3
_CARD_SLACK = 1e-4  # a card gives five digits
_READ_BY_TRANSFORMERS = (*files.TOKENIZER, *files.TEMPLATES, *files.WEIGHTS, files.ADAPTER_CONFIG)


def seal(folder: Path, receipt: Receipt) -> None:
    """Reads back what has just been written, and leaves the receipt with its checksums."""
    receipt = receipt.model_copy(
        update={"files": {name: Checksum.of(folder / name) for name in file_names(folder)}}
    )
    if faults := [*_structure_faults(folder, receipt.format), *_size_faults(receipt)]:
        raise FaultyExportError(f"the export was read back and discarded. {' '.join(faults)}")
    write_receipt(folder, receipt)


def receipt_faults(folder: Path, receipt: Receipt) -> list[str]:
    """A sentence for each way in which the folder is not what its receipt says. The card may be edited."""
    faults = [
        fault
        for name, wanted in receipt.files.items()
        if name != CARD and (fault := difference(folder, name, wanted))
    ]
    faults += [f"{name} was added, and changes what is loaded." for name in intruders(folder, receipt)]
    return faults + _size_faults(receipt)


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
    if receipt.format == "gguf":
        return []
    paths = [*folder.glob("*"), *folder.glob(f"{files.MORE_TEMPLATES}/*")]
    names = {path.relative_to(folder).as_posix() for path in paths} - receipt.files.keys()
    return sorted(name for name in names if files.matches(name, _READ_BY_TRANSFORMERS))


def card_faults(folder: Path, card: CardFacts) -> list[str]:
    """What can be told of an export that has no receipt."""
    faults = _structure_faults(folder, card.format)
    if not faults and card.file_size_mb and card.format in ("gguf", "compressed-tensors"):
        size = sum(path.stat().st_size for path in _weights(folder, card.format)) / 1e6
        if abs(size / card.file_size_mb - 1) > (_CARD_SLACK if card.format == "gguf" else _SAFETENSORS_SLACK):
            faults.append(f"Its weights take {size:.5g} MB, and its card says {card.file_size_mb:.5g}.")
    return faults


def _size_faults(receipt: Receipt) -> list[str]:
    size, faults = sum(receipt.files[name].size for name in receipt.weights), []
    slack = 0 if receipt.format == "gguf" else _SAFETENSORS_SLACK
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


def _weights(folder: Path, format: str) -> list[Path]:
    if format in ("gguf", "packed"):
        return sorted(path for path in folder.iterdir() if holds_weights(path.name))
    return files.weight_files(folder)


def _structure_faults(folder: Path, format: str) -> list[str]:
    needed = [] if format == "gguf" else [files.CONFIG, *[MANIFEST] * (format == "packed")]
    faults = [f"{name} is missing." for name in needed if not (folder / name).is_file()]
    try:
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", *needed):
            files.read_json(folder / name)
        weights = _weights(folder, format)
    except InputError as error:
        return [*faults, f"It is damaged: {error}."]
    faults += filter(None, map(_damage, weights))
    return faults if weights else [*faults, "Its weights are missing."]


def _damage(path: Path) -> str | None:
    """Opens a file of weights with the reader of its format's makers."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                return None
        ends = (tensor.data_offset + int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
        size, end = path.stat().st_size, padded(max(ends))
    except FileNotFoundError:
        return f"{path.name} is missing."
    except (OSError, SafetensorError, ValueError, IndexError, KeyError, OverflowError):
        return f"{path.name} is damaged or incomplete."
    return None if size == end else f"{path.name} has {size:,} bytes, and its tensors end at {end:,}."
