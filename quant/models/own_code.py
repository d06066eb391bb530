"""The code that a model brings with it, and whether this user has run it on this machine. It imports no torch."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.config.model import ResolvedModel
from quant.config.trial import digest
from quant.errors import InputError
from quant.models.adapter import BASE
from quant.models.checkpoint import file_hash
from quant.models.files import read_json
from quant.models.sources import fetch_model

_GENERATE = "custom_generate/generate.generate"  # transformers runs it without an `auto_map`


@dataclass(frozen=True)
class Module:
    """A file that transformers would import."""

    folder: Path
    hashes: dict[str, str]
    """The hashes of this file and of those that it imports, by their names within the folder."""


@dataclass(frozen=True)
class OwnCode:
    """All that `trust_remote_code` lets a model run."""

    modules: list[Module]
    configurations: list[str]
    """The hashes of the configuration files, which decide what trusted code goes on to load."""

    @property
    def record(self) -> Path:
        """The file whose existence says that this user has trusted the code."""
        content = [[module.hashes for module in self.modules], self.configurations]
        return cache_dir() / "trusted" / digest(content)

    @property
    def has_run_here(self) -> bool:
        """Whether a sweep of this user trusted it, or transformers has imported all of it for this user."""
        return _is_ours(self.record) or all(map(_was_imported, self.modules))


def own_code(model: ResolvedModel) -> OwnCode:
    """Finds the code of a model, and of an adapter's base, without running any."""
    top = fetch_model(model, weights=False)
    modules: list[Module] = []
    configurations: list[str] = []
    for folder in [top, (top / BASE).resolve()] if model.base else [top]:
        paths = sorted([*folder.glob("*config*.json"), *folder.glob("*/*config*.json")])
        configurations += map(file_hash, paths)
        references = {_GENERATE, *(found for path in paths for found in _references(read_json(path)))}
        modules += filter(None, (_module(folder, reference) for reference in sorted(references)))
    return OwnCode(modules, configurations)


def remember_trust(model: ResolvedModel) -> None:
    """Records that this user's spec trusts the model's code. Without the record, an export only asks again."""
    if model.trust_remote_code:
        with contextlib.suppress(InputError, OSError):
            disk.keep(own_code(model).record, os.fsencode(f"{model.path}\n"))


def _references(value: Any, mapped: bool = False) -> Iterator[str]:
    """Each `module.Class` or `repository--module.Class` under an `auto_map`, at any depth."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _references(part, mapped or key == "auto_map")
    elif isinstance(value, list):
        for part in value:
            yield from _references(part, mapped)
    elif mapped and isinstance(value, str):
        yield value


def _module(folder: Path, reference: str) -> Module | None:
    """Finds a reference's files where transformers would. It is None if the model's own folder lacks the module."""
    repository, _, name = reference.rpartition("--")
    if repository:
        folder = Path(repository) if os.path.isdir(repository) else _hub_code(repository)
    path = folder / f"{name.rpartition('.')[0]}.py"
    if not repository and not os.path.isfile(path):
        return None
    from transformers.dynamic_module_utils import get_relative_import_files

    try:
        paths = [path, *map(Path, get_relative_import_files(path))]
        return Module(folder, {os.path.relpath(each, folder): file_hash(each) for each in paths})
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the code of {reference!r}: {error}") from error


def _hub_code(repository: str) -> Path:
    """The newest code of another repository, since an `auto_map` cannot pin a commit."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns="*.py"))
    except Exception as error:  # the library's errors and its transports' have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot read the code in {repository!r}: {cause}") from error


def _was_imported(module: Module) -> bool:
    """Transformers copies the code that it is trusted to import into its cache, under its folder's name.

    These copies are the only trace that a sweep of an earlier release has left.
    """
    from transformers import dynamic_module_utils as library

    root = Path(library.HF_MODULES_CACHE, library.TRANSFORMERS_DYNAMIC_MODULE_NAME)
    return any(
        _letters(module.folder.name) in map(_letters, copy.relative_to(root).parts)
        and all(
            (copy / name).resolve().is_relative_to(copy.resolve())
            and _is_ours(copy / name)
            and file_hash(copy / name) == expected
            for name, expected in module.hashes.items()
        )
        for copy in root.glob("**/")
    )


def _letters(name: str) -> str:
    """What a folder's name has in common with the name of the package that transformers makes of it."""
    return re.sub(r"_dot_|_hyphen_|[\W_]", "", name)


def _is_ours(path: Path) -> bool:
    """A cache may be shared with other users, whose trust does not count."""
    return os.path.isfile(path) and path.stat().st_uid == os.getuid()
