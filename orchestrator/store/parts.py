"""How a file grows in a bucket, whose objects cannot be appended to.

`run.log` is written as `run.000001.log`, `run.000002.log` and so on, and none of these ever changes. Its writer
joins them into `run.log` when it ends. Anyone may join the first 2 into `run.first000002.log` before that, which
is safe even if the writer is still alive. A part is deleted only once an object that covers it exists, and
readers skip what is covered, so a kill at any moment loses and doubles nothing.

A listing is no snapshot, but it goes in order of name, and an object sorts after all that it covers. So a listing
that comes too late for a part still finds its cover.

Plain Parquet readers know none of this, so a run deletes and covers no part of a file of rows: only `quantsweep
compact` does. To keep our own reading fast, the parts after the first are in a folder, `run.added/000002.parquet`,
which a listing shows as one name, and the writer leaves a copy of them all in `_joined.run.parquet`, which those
readers skip. The first part stays outside, so that a release that looks into no folder still sees a later format.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.store.schema import as_parquet

_PART = re.compile(r"(.+)\.(first|added/)?(\d{6,})(\.parquet|\.log|\.jsonl)")
COPY = "_joined."


@dataclass(frozen=True)
class Layout:
    """The objects of one file."""

    parts: list[str]
    """These hold its content, in order."""
    covered: list[str]
    """These only repeat some of it."""
    joinable: int = 0
    """This many of `parts` follow each other without a gap, from the start."""
    last: int = 0
    """The last of those has this number."""


def part_name(file: str, number: int, first: bool = False) -> str:
    """The name of one part, or of the `first` so many together.

    >>> part_name("run.log", 2), part_name("run.log", 2, first=True)
    ('run.000002.log', 'run.first000002.log')
    >>> part_name("run.parquet", 1), part_name("run.parquet", 2)
    ('run.000001.parquet', 'run.added/000002.parquet')
    """
    path = PurePosixPath(file)
    kind = "first" if first else "added/" if path.suffix == ".parquet" and number > 1 else ""
    return f"{path.stem}.{kind}{number:06}{path.suffix}"


def files_with_folders(folders: Iterable[str]) -> set[str]:
    """The files whose later parts are in these folders."""
    return {f"{name.removesuffix('.added')}.parquet" for name in folders if name.endswith(".added")}


def layouts(names: Iterable[str]) -> dict[str, Layout]:
    """Sorts a folder's objects into files.

    >>> layouts(["a.000002.log", "a.000003.log", "a.first000002.log"])["a.log"].parts
    ['a.first000002.log', 'a.000003.log']
    """
    whole: set[str] = set()
    numbered: dict[str, list[tuple[int, bool, str]]] = defaultdict(list)
    for name in names:
        if match := _PART.fullmatch(name):
            numbered[match[1] + match[4]].append((int(match[3]), match[2] == "first", name))
        else:
            whole.add(name)
    found = {file: Layout([file], [name for _, _, name in numbered.pop(file, ())]) for file in whole}
    for file, objects in numbered.items():
        objects.sort()
        start = max((index for index, (_, first, _) in enumerate(objects) if first), default=0)
        joinable = last = 0
        for number, first, _ in objects[start:]:
            if not first and number != last + 1:
                break
            joinable, last = joinable + 1, number
        ordered = [name for _, _, name in objects]
        found[file] = Layout(ordered[start:], ordered[:start], joinable, last)
    return found


def join(file: str, contents: dict[str, bytes]) -> bytes:
    """The content of a file, from that of its parts by name. A damaged part raises `ValueError`."""
    if file in contents or not file.endswith(".parquet"):
        return b"".join(contents.values())
    return as_parquet(pa.concat_tables([rows_in(*part) for part in contents.items()]).combine_chunks())


def rows_in(name: str, content: bytes) -> pa.Table:
    """The rows of one object. A damaged one raises `ValueError`."""
    try:
        return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(
            use_threads=False
        )
    except (OSError, pa.ArrowInvalid) as error:
        raise ValueError(f"in its part {name}") from error
