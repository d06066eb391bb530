"""The paths of checkpoints and tasks in a spec. A relative one starts at the spec's folder."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from quant.errors import InputError


def spec_folder(info: ValidationInfo) -> Path:
    """The folder of the spec that is being checked, or the current one if it has no file."""
    return (info.context or {}).get("folder") or Path.cwd()


def locate_checkpoint(given: str | os.PathLike[str], folder: Path) -> str:
    """Returns an absolute path, or a Hub id as it is: `owner/repository`, perhaps with `/file.gguf` after it."""
    if not (text := os.fspath(given).strip()):
        raise InputError("must not be empty")
    local = absolute(text, folder)
    if os.path.exists(local):
        return local
    shaped_like_an_id = text.count("/") >= 2 if text.lower().endswith(".gguf") else text.count("/") == 1
    starts_here = text.startswith((".", "/", "~")) or (folder / text.partition("/")[0]).is_dir()
    if isinstance(given, str) and shaped_like_an_id and not starts_here:
        return text
    raise InputError(f"there is no {local}")


def locate_task(given: Any, folder: Path) -> str:
    """Returns the absolute path of a task's YAML file, or the name of one of the harness's tasks as it is."""
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given).strip()):
        raise InputError("each of `tasks` is a task's name, or the path of its YAML file")
    if "/" not in text and not text.lower().endswith((".yaml", ".yml")):
        return str(text)
    if not os.path.isfile(local := absolute(text, folder)):
        raise InputError(f"`tasks` names {text}, but there is no file {local}")
    return local


def absolute(text: str, folder: Path) -> str:
    """A path as a spec in this folder means it."""
    return os.path.abspath(folder / os.path.expanduser(text))
