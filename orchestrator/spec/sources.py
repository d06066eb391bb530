"""Entries of `models`, `datasets` and `calibration`: short forms, labels and paths."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, ValidationInfo

from orchestrator.spec.problems import Problem, explain, refuse, unknown_key
from quant.config import CalibrationConfig, DatasetConfig, ModelConfig
from quant.errors import suggest

MAX_LABEL = 200
_DATA_SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")

Source = TypeVar("Source", bound=BaseModel)
Labelled = TypeVar("Labelled", ModelConfig, DatasetConfig)


def check_model(entry: Any, info: ValidationInfo) -> ModelConfig:
    """A model from its entry."""
    from quant.models.sources import MODEL_PRESETS

    return _check(ModelConfig, entry, MODEL_PRESETS, info)


def check_dataset(entry: Any, info: ValidationInfo) -> DatasetConfig:
    """A dataset from its entry."""
    from quant.data import DATASET_PRESETS

    return _check(DatasetConfig, entry, DATASET_PRESETS, info)


def check_calibration(entry: Any, info: ValidationInfo) -> CalibrationConfig:
    """The calibration data from its section."""
    from quant.data import DATASET_PRESETS

    return _check(CalibrationConfig, entry, DATASET_PRESETS, info)


def distinct_labels(sources: Sequence[Labelled]) -> tuple[Labelled, ...]:
    """Drops repeated entries, and refuses different ones under one label."""
    first: dict[str, Labelled] = {}
    text = "another entry has this label; give one of them its own `name`"
    clashes: list[Problem] = [
        ((index,), source.name, text)
        for index, source in enumerate(sources)
        if first.setdefault(source.name, source) != source
    ]
    if clashes:
        refuse(clashes)
    return tuple(first.values())


def _check(kind: type[Source], entry: Any, presets: Collection[str], info: ValidationInfo) -> Source:
    if isinstance(entry, BaseModel):
        entry = entry.model_dump()
    if isinstance(entry, str | os.PathLike):
        entry = {"path": entry}
    if not isinstance(entry, dict):
        refuse([((), entry, "must be a preset, a Hub id, a path, or a mapping with `path`")])
    fields = {key: value for key, value in entry.items() if value is not None}
    problems: list[Problem] = []
    if "path" not in fields and isinstance(fields.get("name"), str) and fields["name"] in presets:
        fields["path"] = fields["name"]
    if isinstance(path := fields.get("path"), str | os.PathLike):
        folder = (info.context or {}).get("folder") or Path.cwd()
        fields["path"], problem = _locate(path, folder, presets)
        problems += [(("path",), str(path), problem)] if problem else []
    if "name" in kind.model_fields:
        fields.setdefault("name", _label(str(fields.get("path"))))
        if not str(fields["name"]).strip() or len(str(fields["name"])) > MAX_LABEL:
            problems.append((("name",), fields["name"], f"a label has 1 to {MAX_LABEL} characters"))
    if isinstance(fields.get("dtype"), str):
        fields["dtype"] = fields["dtype"].lower()
    try:
        source = kind.model_validate(fields)
    except ValidationError as error:
        for details in error.errors(include_url=False):
            extra = details["type"] == "extra_forbidden"
            text = unknown_key(details["loc"][-1], kind.model_fields) if extra else explain(details)
            problems.append((details["loc"], details["input"], text))
    if problems:
        refuse(problems)
    return source


def _locate(given: str | os.PathLike[str], folder: Path, presets: Collection[str]) -> tuple[str, str | None]:
    """Returns a preset or Hub id as it is, or a local path made absolute, together with any problem that it has."""
    text = os.fspath(given).strip()
    if isinstance(given, str) and text.lower() in presets:
        return text.lower(), None
    if not text:
        return text, "must not be empty"
    local = os.path.abspath(folder / os.path.expanduser(text))
    if os.path.exists(local):
        return local, None
    if "\\" in text:
        return text, "no such file or folder; write paths with /"
    is_path = text.startswith((".", "/", "~")) or text.count("/") > 1 or text.lower().endswith(_DATA_SUFFIXES)
    if isinstance(given, str) and not is_path:
        return text, None
    parent, name = os.path.split(local)
    beside = os.listdir(parent) if os.path.isdir(parent) and os.access(parent, os.R_OK) else []
    hint = suggest(name, beside)
    return local, f"there is no {local}" + (f"; {hint}" if hint.startswith("did") else "")


def _label(path: str) -> str:
    last = Path(path)
    return last.stem if last.suffix.lower() in _DATA_SUFFIXES else last.name
