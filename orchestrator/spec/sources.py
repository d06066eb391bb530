"""Entries of `models`, `datasets` and `calibration`: short forms, labels and paths."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, ValidationInfo

from orchestrator.spec.paths import absolute, locate_checkpoint, spec_folder
from orchestrator.spec.problems import Problem, problems_in, refuse
from quant.config import CalibrationConfig, DatasetConfig, ModelConfig
from quant.errors import InputError, suggest

MAX_LABEL = 200
_DATA_SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")

Source = TypeVar("Source", bound=BaseModel)
Labelled = TypeVar("Labelled", ModelConfig, DatasetConfig)


class _Glob(ModelConfig):
    """An entry that stands for several models, until `distinct_labels` puts them in its place."""

    matches: tuple[ModelConfig, ...]


def check_model(entry: Any, info: ValidationInfo) -> ModelConfig:
    """A model from its entry."""
    from quant.models.sources import MODEL_PRESETS

    fields = entry if isinstance(entry, dict) else {"path": entry}
    if (found := _matching_folders(fields.get("path"), info)) is None:
        return _check(ModelConfig, entry, MODEL_PRESETS, info)
    prefix = "" if fields.get("name") is None else f"{fields['name']}-"
    matches = tuple(
        _check(ModelConfig, fields | {"path": path, "name": prefix + label}, (), info)
        for path, label in found
    )
    return _Glob(name=prefix, path=os.fspath(fields["path"]), matches=matches)


def _matching_folders(given: Any, info: ValidationInfo) -> list[tuple[Path, str]] | None:
    """A glob's models in natural order, each labelled by its path from the first wildcard on. None if it is no glob."""
    from quant.models.files import ADAPTER_CONFIG, CONFIG

    if not isinstance(given, str | os.PathLike):
        return None
    pattern = Path(os.path.expanduser(os.fspath(given).strip()))
    start = next((n for n, part in enumerate(pattern.parts) if glob.has_magic(part)), None)
    folder = spec_folder(info)
    if start is None or os.path.exists(folder / pattern):
        return None
    root = folder.joinpath(*pattern.parts[:start])
    names = glob.glob(os.path.join(*pattern.parts[start:]), root_dir=root, recursive=True)
    names = [name for name in names if any(os.path.isfile(root / name / c) for c in (CONFIG, ADAPTER_CONFIG))]
    if not names:
        refuse(
            [(("path",), str(given), f"matches no folder with a {CONFIG} or an {ADAPTER_CONFIG} in {root}")]
        )
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [(root / name, "-".join(Path(name).parts)) for name in names]


def check_dataset(entry: Any, info: ValidationInfo) -> DatasetConfig:
    """A dataset from its entry."""
    from quant.data import DATASET_PRESETS

    return _check(DatasetConfig, entry, DATASET_PRESETS, info)


def check_calibration(entry: Any, info: ValidationInfo) -> CalibrationConfig:
    """The calibration data from its section."""
    from quant.data import DATASET_PRESETS

    return _check(CalibrationConfig, entry, DATASET_PRESETS, info)


def distinct_labels(sources: Sequence[Labelled]) -> tuple[Labelled, ...]:
    """Expands globs, drops repeated entries, and refuses different ones under one label, or none at all."""
    if not sources:
        raise InputError("must not be empty")
    first: dict[str, Labelled] = {}
    text = "another entry has this label; give one of them its own `name`"
    clashes: list[Problem] = [
        ((index,), source.name, text)
        for index, source in _expanded(sources)
        if first.setdefault(source.name, source) != source
    ]
    if clashes:
        refuse(clashes)
    return tuple(first.values())


def _expanded(sources: Sequence[Any]) -> list[tuple[int, Any]]:
    """Each source with its entry's index. Where a glob's labels are another's too, they start further up the path."""
    entries = [list(source.matches) if isinstance(source, _Glob) else [source] for source in sources]
    paths: dict[str, set[str]] = {}
    for each in (each for entry in entries for each in entry):
        paths.setdefault(each.name, set()).add(each.path)
    for source, entry in zip(sources, entries, strict=True):
        rivals = {path for each in entry for path in paths[each.name] if len(paths[each.name]) > 1}
        if rivals and isinstance(source, _Glob) and not source.name:
            shared = os.path.commonpath(
                [os.path.dirname(os.path.abspath(path)) for path in rivals | {each.path for each in entry}]
            )
            names = ("-".join(Path(each.path).relative_to(shared).parts) for each in entry)
            entry[:] = [
                each.model_copy(update={"name": name}) for each, name in zip(entry, names, strict=True)
            ]
    return [(index, each) for index, entry in enumerate(entries) for each in entry]


def _check(kind: type[Source], entry: Any, presets: Collection[str], info: ValidationInfo) -> Source:
    if isinstance(entry, BaseModel):
        entry = entry.model_dump(exclude_unset=True)
    if isinstance(entry, str | os.PathLike):
        entry = {"path": entry}
    if not isinstance(entry, dict):
        refuse([((), entry, "must be a preset, a Hub id, a path, or a mapping with `path`")])
    fields = {key: value for key, value in entry.items() if value is not None}
    problems: list[Problem] = []
    if "path" not in fields and isinstance(fields.get("name"), str) and fields["name"] in presets:
        fields["path"] = fields["name"]
    if isinstance(path := fields.get("path"), str | os.PathLike):
        fields["path"], problem = _locate(path, spec_folder(info), presets)
        problems += [(("path",), str(path), problem)] if problem else []
    if kind is ModelConfig and isinstance(template := fields.get("gguf_template"), str | os.PathLike):
        try:
            fields["gguf_template"] = _locate_template(template, spec_folder(info))
        except InputError as error:
            problems.append((("gguf_template",), str(template), str(error)))
    if "name" in kind.model_fields:
        fields.setdefault("name", _label(str(fields.get("path"))))
        if not str(fields["name"]).strip() or len(str(fields["name"])) > MAX_LABEL:
            problems.append((("name",), fields["name"], f"a label has 1 to {MAX_LABEL} characters"))
    if isinstance(fields.get("dtype"), str):
        fields["dtype"] = fields["dtype"].lower()
    try:
        source = kind.model_validate(fields)
    except ValidationError as error:
        problems += problems_in(error, kind.model_fields)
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
    local = absolute(text, folder)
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


def _locate_template(given: str | os.PathLike[str], folder: Path) -> str:
    found = locate_checkpoint(given, folder)
    if not os.path.isfile(found) and (os.path.isabs(found) or not found.lower().endswith(".gguf")):
        raise InputError("must name a GGUF file, by its path or as owner/repository/file.gguf")
    return found


def _label(path: str) -> str:
    last = Path(path)
    return last.stem if last.suffix.lower() in _DATA_SUFFIXES else last.name
