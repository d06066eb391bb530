"""What a model's card and its folder's name say of it. It imports no torch."""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from quant.config.trial import digest
from quant.errors import InputError
from quant.models.adapter import ADAPTER, BASE
from quant.models.files import CONFIG, read_json

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---(\n|\Z)", re.DOTALL)
_ABOUT = (
    *("name", "author", "version", "organization", "description", "finetune", "basename", "size_label"),
    *("url", "doi", "uuid", "repo_url"),
)
_TEXTS = (
    *_ABOUT,
    *(f"model_{key}" for key in (*_ABOUT, "creator", "type")),
    *("license_name", "license_link", "pipeline_tag", "base_model_relation"),
)
_LISTS = ("license", "tags", "language", "languages")
BASES = ("base_model", "base_models", "base_model_sources")
LICENCE = ("license", "license_name", "license_link")
_SOURCES = (*BASES, "datasets", "dataset", "dataset_sources")
_UNREAD = "quantsweep_card_unread"


def published_name(folder: Path) -> str:
    """The repository of a Hub snapshot, as owner/name, or else the folder's own name."""
    if (folder / ADAPTER).is_symlink():
        folder = (folder / ADAPTER).readlink()
    return _repository(folder) or _text(folder.resolve().name)


def _repository(folder: Path) -> str | None:
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return None


def is_hub_id(name: Any) -> bool:
    """Whether it has the form owner/name, and is not that of a trainer's folder."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/(?!checkpoint-\d+$)\w[\w.-]*", name, re.A))


def saved_name(folder: Path) -> str | None:
    """The Hub id that config.json says the model was loaded from. A fine-tune has its base's there."""
    with contextlib.suppress(InputError):
        if is_hub_id(name := read_json(folder / CONFIG).get("_name_or_path")):
            return name
    return None


def read_card(folder: Path) -> dict[str, Any] | None:
    """The facts in README.md's front matter, all as text. It is None if they cannot be read.

    An adapter names the base that it is merged into, and has that one's licence and languages unless it gives its own.
    """
    if (folder / ADAPTER).is_symlink():
        return _adapters_card((folder / ADAPTER).readlink(), (folder / BASE).readlink())
    card, name, saved = _front_matter(folder), published_name(folder), saved_name(folder)
    if card is not None and saved and "/" not in name and not saved.endswith(f"/{name}"):
        return card if card.keys() & BASES else card | {"base_model": [saved]}
    return card


def _adapters_card(adapter: Path, base: Path) -> dict[str, Any] | None:
    if (own := _front_matter(adapter)) is None:
        return None
    kept = ("language", "languages", *(() if own.keys() & LICENCE else LICENCE))
    card = {key: value for key, value in (_front_matter(base) or {}).items() if key in kept}
    card |= {key: value for key, value in own.items() if key not in (*BASES, "tags")}
    # peft's tag says that the files are an adapter, and may hold a local path.
    if tags := [tag for tag in own.get("tags", []) if not tag.startswith("base_model:")]:
        card["tags"] = tags
    return card | {"base_model": [published_name(base)], "base_model_relation": "finetune"}


def _front_matter(folder: Path) -> dict[str, Any] | None:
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
    """A model or a dataset, given by its name or by its parts. Of a local path only the name is kept."""
    if isinstance(value, dict):
        return {key: text for key in _ABOUT if (text := _text(value.get(key)))}
    if (name := _text(value)).startswith(("/", "./", "../", "~/")):
        return _repository(Path(name)) or Path(name).name
    return name


def card_fingerprint(folder: Path) -> str:
    """Hashes the model's name and its card's facts. The card's prose may change."""
    return digest([published_name(folder), read_card(folder)])


def leave_card_unread(model: Any) -> None:
    """Marks a loaded model, and so its copies, as that of a row which was planned without its card."""
    vars(model)[_UNREAD] = True


def is_card_unread(model: Any) -> bool:
    return _UNREAD in vars(model)
