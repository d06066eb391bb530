"""Writes an export's folder so that a failure leaves nothing half written."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from quant.errors import InputError


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files are moved into `folder` only once all of them are written."""
    made = False
    try:
        made = not folder.exists()
        if not made and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists already; give a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as staging:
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
