"""How every cache on the node's disk locks, writes, checks and evicts its files. It imports no torch.

What a cache holds can be made again, so a damaged file is a missing one, and a full or unwritable disk is no error.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

_SPARE_BYTES = 2 * 10**9  # left free on the disk
_MOST_WAITING = 4  # as many as a block has Hessians


@contextlib.contextmanager
def locked(path: Path) -> Iterator[OSError | None]:
    """Holds the lock of a cache's entry. If its folder cannot be written, it gives the error instead."""
    with contextlib.ExitStack() as held:
        obstacle = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            obstacle = error
        yield obstacle


def is_locked(path: Path) -> bool:
    """Whether someone holds the lock of this entry."""
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


@contextlib.contextmanager
def in_background() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a function that hands a write to another thread, and waits only while a few others are unfinished.

    The writes run in order, and all have ended when the context does.
    """
    waiting: deque[Future[object]] = deque()

    def submit(write: Callable[[], object]) -> None:
        if len(waiting) >= _MOST_WAITING:
            waiting.popleft().result()
        waiting.append(thread.submit(write))

    with ThreadPoolExecutor(1, "cache") as thread:
        yield submit
    for write in waiting:
        write.result()


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a path at which to write a file or a folder. Once that is whole, it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        yield (draft := Path(scratch, "draft"))
        draft.replace(path)


def checksum(path: Path, *parts: bytes | memoryview) -> str:
    """It covers the entry's name too, so that a file in another's place counts as damaged."""
    total = xxhash.xxh3_128("/".join(path.parts[-2:]).encode(errors="replace"))
    for part in parts:
        total.update(part)
    return total.hexdigest()


def keep(path: Path, content: bytes) -> None:
    """Writes a small file behind its checksum."""
    with contextlib.suppress(OSError), drafted(path) as draft:
        draft.write_bytes(f"{checksum(path, content)}\n".encode() + content)


def recall(path: Path) -> bytes | None:
    """What `keep` wrote, unless it is gone or damaged."""
    with contextlib.suppress(OSError):
        expected, _, content = path.read_bytes().partition(b"\n")
        if expected == checksum(path, content).encode():
            return content
    return None


def make_room(
    root: Path, size: float, kept_bytes: float, in_use_s: float = 0, yielding: bool = False
) -> bool:
    """Removes a cache's oldest entries down to `kept_bytes`, and tells whether the disk then has room for `size`.

    An entry that was touched within `in_use_s` stays, since a running trial may be reading it. A `yielding` cache
    gives up further entries if that makes the room.
    """
    try:
        root.mkdir(parents=True, exist_ok=True)
        entries = sorted(_entries(root), reverse=True)
        lacking = size + _SPARE_BYTES - shutil.disk_usage(root).free
        if yielding and 0 < lacking <= (held := sum(each for _, each, _ in entries)):
            kept_bytes = min(kept_bytes, held - lacking)
        kept = 0
        for touched, own_bytes, path in entries:
            kept += own_bytes
            if kept > kept_bytes and (not in_use_s or time.time() - touched > in_use_s):
                with contextlib.suppress(
                    OSError
                ):  # another worker is doing the same, or it is another user's
                    (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
        return shutil.disk_usage(root).free >= size + _SPARE_BYTES
    except OSError:
        return False


def _entries(root: Path) -> Iterator[tuple[float, int, str]]:
    """When each was touched, its bytes and its path."""
    for entry in list(os.scandir(root)):
        if not entry.name.endswith(".lock"):
            with contextlib.suppress(OSError):  # a draft may be gone by now
                files = list(os.scandir(entry)) if entry.is_dir() else [entry]
                yield entry.stat().st_mtime, sum(file.stat().st_size for file in files), entry.path
