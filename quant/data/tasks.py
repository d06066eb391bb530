"""The files of a local task of lm-evaluation-harness. It imports neither torch nor the harness."""

import glob
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from quant.errors import InputError
from quant.extras import require_extra


@dataclass(frozen=True)
class LocalTask:
    """A task's YAML file, with what it includes."""

    locations: dict[str, Any]
    """Its `dataset_path` and `dataset_kwargs`, in which local paths are absolute."""
    files: list[Path]
    """Its YAML files, the Python files that they name, and its local data."""


def harness_version() -> str:
    """Returns the installed version of the harness, which decides what a named task is."""
    require_extra("tasks", "eval.tasks")
    return version("lm_eval")


def read_task(path: Path) -> LocalTask:
    """Reads a task without running its code. Relative paths of data start at the file's folder."""
    files: list[Path] = []
    config = _read(path, files, ())
    if not isinstance(config.get("task"), str):
        raise InputError(f"the task {path} must name one task under `task`; list a group's files one by one")

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(each) for key, each in value.items()}
        if isinstance(value, list):
            return [located(each) for each in value]
        if "://" in str(value):
            return value
        pattern = str(Path(glob.escape(str(path.parent))) / Path(str(value)).expanduser())
        if not (found := sorted(map(Path, glob.glob(pattern, recursive=True)))):
            raise InputError(f"the task {path} reads {value}, but there is no {path.parent / str(value)}")
        for each in found:
            files.extend(sorted(file for file in (each, *each.rglob("*")) if file.is_file()))
        return str(path.parent / Path(str(value)).expanduser())

    source, options = str(config.get("dataset_path") or ""), dict(config.get("dataset_kwargs") or {})
    locations: dict[str, Any] = {"dataset_kwargs": options}
    on_hub = "/" in source and not source.startswith((".", "/", "~")) and not (path.parent / source).is_dir()
    if source.startswith((".", "/", "~")) or (source and (path.parent / source).is_dir()):
        locations["dataset_path"] = located(source)  # `data_files` then starts at that folder
    elif options.get("data_dir") and not on_hub:
        options["data_dir"] = located(options["data_dir"])
    elif options.get("data_files") and not on_hub:
        options["data_files"] = located(options["data_files"])
    return LocalTask(locations, files)


def _read(path: Path, files: list[Path], including: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in including:
        raise InputError(f"the task {path} includes itself")

    class Loader(yaml.SafeLoader):
        """Notes the file of each `!function`."""

    def function(loader: yaml.SafeLoader, node: Any) -> str:
        module = path.parent / f"{str(node.value).rpartition('.')[0].replace('.', '/')}.py"
        files.extend([module] if module.is_file() else [])
        return str(node.value)

    Loader.add_constructor("!function", function)
    try:
        config = yaml.load(path.read_bytes(), Loader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the task {path}: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not isinstance(config.get("dataset_kwargs") or {}, dict):
        raise InputError(f"{path} is not a task of lm-evaluation-harness")
    files.append(path)
    included = config.get("include") or []
    merged: dict[str, Any] = {}
    for name in included if isinstance(included, list) else [included]:
        merged |= _read(path.parent / str(name), files, (*including, path.resolve()))
    return merged | config
