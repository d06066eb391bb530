"""File names, atomic writes, and what is said of a file that cannot be used."""

import errno
import hashlib
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.store.place import Place
from orchestrator.store.schema import FORMAT_VERSION
from quant.errors import QuantsweepError

logger = logging.getLogger("orchestrator.store")

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-z]+")
"""A run's id starts with a second in UTC, so the names of its files tell the run and its place in the order."""

_ADVICE = {
    errno.ENOSPC: "the disk is full; free some space",
    errno.EDQUOT: "the disk quota is used up; free some space",
    errno.EROFS: "the folder is read-only; choose another with --results",
    errno.EACCES: "the folder is read-only for this user; allow writing, or choose another with --results",
}
_LONGEST_NAME = 120  # bytes; leaves room for suffixes under the usual limit of 255
_reported: set[tuple[str, str]] = set()


class StoreError(QuantsweepError):
    """The results cannot be written or read."""


def safe_name(label: str, reserved: bool = False) -> str:
    """A label as one part of a path. A label that had to change gets a hash, so that no two meet.

    >>> safe_name("SmolLM2-135M"), safe_name("../x")
    ('SmolLM2-135M', 'x-d6b96a')
    """
    name = re.sub(r"[^\w.+=-]+", "-", label).lstrip(".+=-").rstrip(".")
    name = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
    if name and name == label and not reserved:
        return name
    return f"{name or 'unnamed'}-{hashlib.sha256(label.encode(errors='replace')).hexdigest()[:6]}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0) or error.strerror or error
        raise StoreError(f"cannot write {path}: {cause}. Rows already stored are untouched.") from error


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Writes a file so that readers see the old or the new one, never a part. A `durable` one survives a power cut."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")  # Parquet readers ignore dot files
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            is_new = not path.exists()
            draft.replace(path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
    if durable and is_new:
        with suppress(OSError):  # some network file systems cannot sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def is_listed(name: str, suffix: str) -> bool:
    """Whether a file has this suffix, and is one that a Parquet reader would see too."""
    return name.endswith(suffix) and name[0] not in "._"


def check_format(path: Place, version: int) -> None:
    """Refuses a file from a later release, whose meaning this one cannot know."""
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} is in results format {version}, and this quantsweep reads up to format "
            f"{FORMAT_VERSION}; upgrade quantsweep, or choose another folder with --results"
        )


def report_damage(path: Place, error: Exception) -> None:
    """Warns, once, that a file is left out."""
    cause = str(error).strip().partition("\n")[0].rpartition("': ")[2][:160].rstrip(".")
    if (str(path), cause) not in _reported:
        _reported.add((str(path), cause))
        logger.warning(
            "%s is damaged or unreadable (%s), so it is left out. Restore it from a backup, or put _ before "
            "its name so that every reader skips it.",
            path,
            cause,
        )
