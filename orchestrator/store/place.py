"""The one interface to stored results, which a folder and a bucket both implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

import pyarrow as pa

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Compacted:
    """The numbers of objects that a compaction wrote and deleted, and of the damaged files that it left alone."""

    written: int = 0
    deleted: int = 0
    damaged: int = 0


class Lock(ABC):
    """A lock among processes, which comes free if its holder dies."""

    @abstractmethod
    def acquire(self, wait: bool = True) -> bool:
        """Takes the lock. Without `wait`, it returns False if a living process has it."""

    @abstractmethod
    def confirm(self) -> None:
        """Raises `StoreError` if the lock has passed to another process. It comes before a write that needs it."""

    @abstractmethod
    def release(self) -> None:
        """Gives the lock back, if this process has it."""


class Place(ABC):
    """A file or a folder of the results, which need not exist.

    Reading a missing or damaged file raises `OSError` or `ValueError`, so that a caller can leave that one out.
    A store that cannot be reached, listed or written raises `StoreError`, which must never pass for damage.
    The methods about parts do what is right for a place that keeps each file whole.
    """

    location: Path | str
    """A path on this machine, or a URL."""
    readers: int
    """It pays to read this many files at once."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.location).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.location).suffix

    def map(self, read: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Calls `read` on the items side by side, and returns the results in their order."""
        with ThreadPoolExecutor(self.readers) as pool:
            return list(pool.map(read, items))

    @contextmanager
    def locked(self) -> Iterator[Lock]:
        """Waits for the lock of this name, and holds it for the block."""
        lock = self.lock()
        lock.acquire()
        try:
            yield lock
        finally:
            lock.release()

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def resolved(self) -> Path | str:
        """The location in a form that holds from any working folder, and is equal for two names of one place."""

    @abstractmethod
    def files(self, suffix: str) -> list[Self]:
        """This folder's files in order of name, without those that Parquet readers skip. A missing folder has none."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is such a file."""

    def is_link(self) -> bool:
        return False

    @abstractmethod
    def changed_since(self, moment: datetime) -> bool: ...

    def parts(self) -> list[Self]:
        """What holds this file's content: the file itself, or in a bucket the parts that are not joined yet."""
        return [self] if self.exists() else []

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def open(self) -> AbstractContextManager[pa.NativeFile]:
        """Opens a file of rows, so that only the columns that are wanted need to be read."""

    @abstractmethod
    def write(self, content: bytes, durable: bool = True) -> None:
        """Readers see the old file or the new one, never a mix. A `durable` one survives a power cut."""

    @abstractmethod
    def append(self, text: str) -> None:
        """Adds lines to a `.log` or `.jsonl` file. Only this object may ever add to that file."""

    def extend(self, added: Callable[[], bytes], whole: Callable[[], bytes]) -> None:
        """Adds rows to a Parquet file, all or none, from a file of the `added` rows or one of the `whole`."""
        self.write(whole())

    def seal(self) -> None:  # noqa: B027
        """Says that `extend` has added the last rows. It changes nothing that a plain Parquet reader sees."""

    def compact(self, ended: Iterable[str] = ()) -> Compacted:
        """Joins the parts of this folder's files. Nothing more may be added to those that are sealed or `ended`."""
        return Compacted()

    @abstractmethod
    def discard(self, name: str) -> None:
        """Removes a file if it can, and the folders that it leaves empty. A name that leads outside is ignored."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raises `StoreError` if this folder cannot take files."""

    @abstractmethod
    def lock(self) -> Lock: ...
