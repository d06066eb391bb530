"""The file `quantsweep-receipt.json` says what an export was made from, and what each of its files must hold."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from quant.config import Frozen
from quant.config.trial import digest
from quant.errors import FaultyExportError, InputError
from quant.models.files import RECEIPT
from quant.targets.container import MODELFILE
from quant.targets.predictions import Predictions
from quant.targets.registry import CONTAINERS

# Raise it with any change to these fields. Older versions stay readable.
VERSION = 2
CARD = "README.md"


class Checksum(Frozen):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        """Reads the whole file, since damage need not change its times."""
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


class Receipt(Frozen):
    version: int = VERSION
    format: Literal[*CONTAINERS]  # type: ignore[valid-type]
    trial_id: str | None = None
    name: str | None = Field(None, pattern=r"^[^./\x00][^/\x00]*$")
    """Tells it from the model's other sizes. In a family it names its subfolder, or its file before the suffix."""
    layers: str | None = None
    """A hash of the row's layer errors. Other hardware rounds the same trial to other codes."""
    source: str | None = None
    """A hash of the model's files beside its weights: its tokenizer, templates, settings and licence."""
    search: dict[str, str] | None = None
    """Hashes of what `auto` was given."""
    row_bytes: int | None = None
    """The size of the weights' files according to the row, if the row describes this format."""
    limit_bytes: int | None = None
    warning: str | None = None
    """Says how the weights differ from those that were scored."""
    files: dict[str, Checksum] = Field(default_factory=dict)
    predictions: Predictions | None = None
    members: list["Receipt"] = Field(default_factory=list)
    """The exports of a family, whose `files` include theirs. It has no trial, sizes or predictions of its own."""

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, Checksum]) -> dict[str, Checksum]:
        for name in files:
            if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or "\0" in name:
                raise ValueError(f"{name!r} is not a file of the export")
        return files

    @field_validator("members")
    @classmethod
    def _named(cls, members: list["Receipt"]) -> list["Receipt"]:
        if any(member.name is None or member.members for member in members):
            raise ValueError("each must be one export, with a name")
        return members

    @property
    def weights(self) -> list[str]:
        """The names of the files that hold the weights."""
        return list(filter(holds_weights, self.files))


def exports_in(folder: Path, receipt: Receipt) -> list[tuple[Path, Receipt]]:
    """The folder and the receipt of each of a family's members, or else of the one export."""
    apart = not CONTAINERS[receipt.format].single_file
    found = [(folder / str(each.name) if apart else folder, each) for each in receipt.members]
    return found or [(folder, receipt)]


def export_path(folder: Path, receipt: Receipt) -> Path:
    """What a runtime is given of one export: the folder, or its one file."""
    return folder / receipt.weights[0] if CONTAINERS[receipt.format].single_file else folder


def layers_digest(row: Mapping[str, Any]) -> str:
    return digest([f"{layer['error']:.4g}" for layer in row.get("layer_errors") or []])


def holds_weights(name: str) -> bool:
    return name.endswith((".gguf", ".safetensors"))


def is_editable(name: str) -> bool:
    """Whether a user may change or remove the file."""
    return PurePosixPath(name).name == CARD or name.endswith(MODELFILE)


def file_names(folder: Path) -> list[str]:
    """Every file in a folder or below it, but the receipt."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if name != RECEIPT)


def write_receipt(folder: Path, receipt: Receipt) -> None:
    """Gives each field a line."""
    fields = receipt.model_dump(mode="json").items()
    lines = (f" {json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in fields)
    (folder / RECEIPT).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_receipt(folder: Path) -> Receipt | None:
    """Returns None if the folder has none, and raises `FaultyExportError` if it is damaged."""
    path = folder / RECEIPT
    try:
        content = json.loads(path.read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version <= VERSION:
            return Receipt.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise FaultyExportError(f"{path} is damaged: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise FaultyExportError(f"{path} is damaged: {error}") from None
    raise InputError(f"{path} is of version {version}, and this quantsweep reads up to {VERSION}; upgrade it")
