"""What a model's card and its folder's name say of it. It imports no torch."""

import re
from pathlib import Path
from typing import Any

import yaml

from quant.config.trial import digest
from quant.models.adapter import ADAPTER

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---(\n|\Z)", re.DOTALL)
_ABOUT = (
    *("name", "author", "version", "organization", "description", "finetune", "basename", "size_label"),
    *("url", "doi", "uuid", "repo_url"),
)
_TEXTS = (
    *_ABOUT,
    *(f"model_{key}" for key in (*_ABOUT, "creator", "type")),
    *("license_name", "license_link", "pipeline_tag"),
)
_LISTS = ("license", "tags", "language", "languages")
_SOURCES = ("base_model", "base_models", "base_model_sources", "datasets", "dataset", "dataset_sources")
_UNREAD = "quantsweep_card_unread"


def published_name(folder: Path) -> str:
    """The repository of a Hub snapshot, as owner/name, or else the folder's own name."""
    if (folder / ADAPTER).is_symlink():
        folder = (folder / ADAPTER).readlink()
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return _text(folder.resolve().name)


def read_card(folder: Path) -> dict[str, Any] | None:
    """The facts in README.md's front matter, all as text. It is None if they cannot be read."""
    try:
        found = _FRONT_MATTER.match((folder / "README.md").read_text(encoding="utf-8-sig"))
        # This loader leaves the language `no` and the version 1.10 as they are written.
        given = yaml.load(found[1].replace("\t", "  "), yaml.BaseLoader) if found else None
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError, RecursionError, yaml.YAMLError):
        return None
    given = given if isinstance(given, dict) else {}
    card: dict[str, Any] = {key: _text(given.get(key)) for key in _TEXTS}
    for key in (*_LISTS, *_SOURCES):
        entries = given[key] if isinstance(given.get(key), list) else [given.get(key)]
        card[key] = list(filter(None, map(_source if key in _SOURCES else _text, entries)))
    return {key: value for key, value in card.items() if value}


def _text(value: Any) -> str:
    known = isinstance(value, str) and value not in ("null", "~")
    return value.encode(errors="replace").decode() if known else ""


def _source(value: Any) -> str | dict[str, str]:
    """A model or a dataset, given by its name or by its parts."""
    if isinstance(value, dict):
        return {key: text for key in _ABOUT if (text := _text(value.get(key)))}
    return _text(value)


def card_fingerprint(folder: Path) -> str:
    """Hashes the model's name and its card's facts. The card's prose may change."""
    return digest([published_name(folder), read_card(folder)])


def leave_card_unread(model: Any) -> None:
    """Marks a loaded model, and so its copies, as that of a row which was planned without its card."""
    vars(model)[_UNREAD] = True


def is_card_unread(model: Any) -> bool:
    return _UNREAD in vars(model)
