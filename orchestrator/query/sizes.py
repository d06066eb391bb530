"""How large a row's model is to ship, and what that saves."""

from collections.abc import Iterable

from orchestrator.methods import BASE
from orchestrator.store.reader import Row


def has_file_size(row: Row) -> bool:
    """Whether the row knows the size of its files. Those of the first release do not."""
    return _file_size(row) is not None


def shipped_size(row: Row) -> float | None:
    """The whole file in MB, which for `base` is the download. An older row has only its size in memory."""
    return _file_size(row) or row["model_size_mb"]


def _file_size(row: Row) -> float | None:
    return (row["original_size_mb"] if row["method"] == BASE else None) or row["file_size_mb"]


def share_of_original(row: Row) -> float | None:
    """The whole file over the checkpoint as it was downloaded."""
    size, original = _file_size(row), row["original_size_mb"]
    return size / original if size and original else None


def older_sizes(rows: Iterable[Row]) -> str | None:
    """Says how many of these rows fall back to `model_size_mb`, if any do."""
    older = sum(not has_file_size(row) and row["model_size_mb"] is not None for row in rows)
    if not older:
        return None
    subject = "1 row was" if older == 1 else f"{older:,} rows were"
    return (
        f"{subject} measured before file sizes were recorded, so model_size_mb, the size in memory, stands in. "
        "`quantsweep run SPEC --force` measures the files."
    )
