"""Writes an export's folder so that a failure leaves nothing half written."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from quant.errors import InputError
from quant.models.files import RECEIPT

_UNFINISHED = ".unfinished-"


def check_empty(folder: Path) -> None:
    """Refuses a folder that holds anything but what a killed export left behind."""
    try:
        taken = folder.exists() and not (
            folder.is_dir() and all(path.name.startswith(_UNFINISHED) for path in folder.iterdir())
        )
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    if taken:
        raise InputError(f"{folder} exists already; give a new or empty folder")


def check_writable(folder: Path, size: float = 0) -> None:
    """Refuses a folder that cannot be made, or cannot take this many bytes. It leaves nothing behind."""
    try:
        whole = Path(os.path.abspath(folder))
        nearest = next(path for path in (whole, *whole.parents) if os.path.lexists(path))
        if nearest == whole and not whole.is_dir():
            raise InputError(f"{folder} exists already; give a new or empty folder")
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=nearest) as trial:
            Path(trial, whole.relative_to(nearest)).mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    if free < size:
        raise InputError(f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free")


@contextlib.contextmanager
def staged(folder: Path, replacing: bool = False) -> Iterator[Path]:
    """Yields a temporary folder, whose files are moved into `folder` only once all of them are written.

    The folder must be empty, unless they are `replacing` its files.
    """
    made = False
    try:
        if not replacing:
            check_empty(folder)
        made = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as staging:
            yield Path(staging)
            readable = folder.stat().st_mode & 0o666  # safetensors makes files that only their owner can read
            # The receipt goes first, so that it shows what a kill has left out.
            for path in sorted(Path(staging).rglob("*"), key=lambda path: path.name != RECEIPT):
                if path.is_file():
                    target = folder / path.relative_to(staging)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.chmod(readable)
                    path.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        if made:
            with contextlib.suppress(OSError):
                folder.rmdir()  # which succeeds only if nothing was written
