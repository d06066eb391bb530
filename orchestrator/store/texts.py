"""Keeps the tokens of the `mixed` text in `texts/`, so that every trial and export of these results reads the same."""

import json

import numpy as np

from orchestrator.store.files import safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.place import Place
from quant.config.trial import digest

TEXTS = "texts"


def _file(results: Location, key: str) -> Place:
    return locate(results) / TEXTS / f"{safe_name(key)}.json"


def has_text(results: Location, key: str) -> bool:
    """Whether there is a file of this text, whole or not."""
    return _file(results, key).exists()


def read_text(results: Location, key: str) -> np.ndarray | None:
    """The tokens [documents, length], or None if they are missing or damaged."""
    try:
        stored = json.loads(_file(results, key).read())
        whole = stored["checksum"] == digest([key, stored["documents"]])
        return np.array(stored["documents"], dtype=np.int64) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def keep_text(results: Location, key: str, documents: np.ndarray) -> np.ndarray:
    """Stores the tokens and returns them. If another run has stored its own meanwhile, it returns those."""
    with (locate(results) / TEXTS / ".lock").locked():
        if (theirs := read_text(results, key)) is not None:
            return theirs
        rows = documents.tolist()
        content = {"checksum": digest([key, rows]), "documents": rows}
        _file(results, key).write(json.dumps(content, separators=(",", ":")).encode())
    return documents
