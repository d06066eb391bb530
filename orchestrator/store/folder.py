"""Results in a folder of this machine, or on a file system that it has mounted."""

import os
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from orchestrator.store.files import StoreError, is_listed, replace_file, writing
from orchestrator.store.place import Lock, Place


class Folder(Place):
    """Files are replaced by renaming and are appended to in place, so none is ever in parts."""

    location: Path
    readers = min(8, pa.cpu_count())

    def __init__(self, path: Path) -> None:
        self.location = path

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.location / name)

    def resolved(self) -> Path:
        return self.location.resolve()

    def files(self, suffix: str) -> list["Folder"]:
        try:
            names = os.listdir(self.location)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StoreError(f"cannot read {self}: {error.strerror}") from error
        return [self / name for name in sorted(names) if is_listed(name, suffix)]

    def exists(self) -> bool:
        return self.location.exists()

    def is_link(self) -> bool:
        return self.location.is_symlink()

    def changed_since(self, moment: datetime) -> bool:
        return self.location.stat().st_mtime >= moment.timestamp()

    def read(self) -> bytes:
        return self.location.read_bytes()

    def open(self) -> pa.NativeFile:
        return pa.OSFile(str(self))

    def write(self, content: bytes, durable: bool = True) -> None:
        replace_file(self.location, content, durable)

    def append(self, text: str) -> None:
        with writing(self.location):
            self.location.parent.mkdir(parents=True, exist_ok=True)
            with self.location.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)

    def discard(self, name: str) -> None:
        path = self.location / name
        if path.resolve().is_relative_to(self.resolved()):
            with suppress(OSError):
                path.unlink()
                if path.parent != self.location:
                    path.parent.rmdir()  # refused unless it is now empty

    def check_writable(self) -> None:
        probe = self.location / f".{secrets.token_hex(8)}.tmp"
        with writing(self.location):
            self.location.mkdir(parents=True, exist_ok=True)
            try:
                probe.write_bytes(bytes(4096))
            finally:
                probe.unlink(missing_ok=True)

    def lock(self) -> Lock:
        return _FileLock(self.location)


class _FileLock(Lock):
    def __init__(self, path: Path) -> None:
        self._folder, self._lock = path.parent, FileLock(path)

    def acquire(self, wait: bool = True) -> bool:
        with writing(self._folder), suppress(Timeout):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=wait)
        return self._lock.is_locked

    def confirm(self) -> None:
        """The system takes the lock from no living process."""

    def release(self) -> None:
        self._lock.release()
