"""How every cache on the node's disk locks, writes, checks and evicts its files. It imports no torch.

What a cache holds can be made again, so a damaged file is a missing one, and a full or unwritable disk is no error.
"""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash
from filelock import FileLock

_SPARE_BYTES = 2 * 10**9  # left free on the disk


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


def make_room(root: Path, size: float, kept_bytes: float, in_use_s: float = 0) -> bool:
    """Removes a cache's oldest entries down to `kept_bytes`, and tells whether the disk then has room for `size`.

    An entry that was touched within `in_use_s` stays, since a running trial may be reading it.
    """
    kept = 0
    with contextlib.suppress(OSError):  # another worker is doing the same, or the files are another user's
        entries = (path for path in root.iterdir() if path.suffix != ".lock")
        for entry in sorted(entries, key=lambda path: -path.stat().st_mtime):
            kept += sum(file.stat().st_size for file in (entry.iterdir() if entry.is_dir() else [entry]))
            if kept > kept_bytes and (not in_use_s or time.time() - entry.stat().st_mtime > in_use_s):
                (shutil.rmtree if entry.is_dir() else Path.unlink)(entry)
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(root).free >= size + _SPARE_BYTES
    return False
