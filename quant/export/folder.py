"""Writes an export's folder so that a failure leaves nothing half written."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from quant.errors import InputError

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


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files are moved into `folder` only once all of them are written."""
    made = False
    try:
        check_empty(folder)
        made = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as staging:
            yield Path(staging)
            readable = folder.stat().st_mode & 0o666  # safetensors makes files that only their owner can read
            for path in Path(staging).iterdir():
                if path.is_file():
                    path.chmod(readable)
                shutil.move(path, folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        if made:
            with contextlib.suppress(OSError):
                folder.rmdir()  # which succeeds only if nothing was written
