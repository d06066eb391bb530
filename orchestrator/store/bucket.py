"""Results under a prefix of an S3 or Google Cloud Storage bucket."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import PurePosixPath

import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from orchestrator.store.files import StoreError, is_listed, logger, report_damage
from orchestrator.store.lease import Lease
from orchestrator.store.objects import Listed, ObjectStore
from orchestrator.store.parts import COPY, Layout, files_with_folders, join, layouts, part_name, rows_in
from orchestrator.store.place import Compacted, Lock, Place

_BLOCK = 2**18  # bytes; a larger file of rows is fetched in such blocks, as its columns are needed
_LISTINGS = 5  # a file's parts vanish only when they are joined, which does not happen this often in a row


class Bucket(Place):
    """A file that grows is kept in parts, as `orchestrator.store.parts` describes, and a lock is a lease."""

    location: str
    readers = 10  # as many as an S3 client keeps connections

    def __init__(self, store: ObjectStore, key: str, listed: dict[str, Listed] | None = None) -> None:
        """`listed` holds the file's parts or their copy, if it comes from a listing."""
        self.location = f"{store.scheme}://{key}"
        self._store, self._key, self._listed = store, key, listed
        self._folder = key.rpartition("/")[0]
        self._written = 0

    def __str__(self) -> str:
        copy = COPY + self.name
        return (
            f"{self._store.scheme}://{self._folder}/{copy}" if copy in (self._listed or ()) else self.location
        )

    def __truediv__(self, name: str) -> "Bucket":
        return Bucket(self._store, f"{self._key}/{name}")

    def resolved(self) -> str:
        return self.location

    def files(self, suffix: str) -> list["Bucket"]:
        objects, folders = self._store.list_top(self._key)
        found, in_folders = layouts(objects), files_with_folders(folders)

        def listed(file: str) -> dict[str, Listed] | None:
            for whole in (file, COPY + file):
                if whole in objects:
                    return {whole: objects[whole]}
            return None if file in in_folders else {name: objects[name] for name in found[file].parts}

        return [
            Bucket(self._store, f"{self._key}/{file}", listed(file))
            for file in sorted(found.keys() | in_folders)
            if is_listed(file, suffix)
        ]

    def exists(self) -> bool:
        return bool(self._list_parts())

    def changed_since(self, moment: datetime) -> bool:
        start = moment.replace(microsecond=0)  # S3 keeps whole seconds
        return any(part.modified >= start for part in (self._listed or self._list_parts()).values())

    def parts(self) -> list["Bucket"]:
        return [
            Bucket(self._store, f"{self._folder}/{n}", {n: part}) for n, part in self._list_parts().items()
        ]

    def read(self) -> bytes:
        names = list(self._listed or [self.name])
        for _ in range(_LISTINGS):
            with suppress(FileNotFoundError):
                return self._joined(self._folder, self.name, names)
            if not (names := list(self._list_parts())):
                raise FileNotFoundError(f"{self} is gone")
        raise StoreError(f"cannot read {self}: the bucket lists objects that it does not return")

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        listed = self._listed or {}
        name = self.name if self.name in listed else COPY + self.name
        if name in listed and listed[name].size > _BLOCK:
            with _Blocks(self._store, f"{self._folder}/{name}", self._key, listed[name].size) as blocks:
                yield pa.PythonFile(blocks, mode="r")
        else:
            yield pa.BufferReader(self.read())

    def write(self, content: bytes, durable: bool = True) -> None:
        self._store.put(self._key, content)

    def append(self, text: str) -> None:
        self._add_part(text.encode(errors="backslashreplace"))

    def extend(self, added: Callable[[], bytes], whole: Callable[[], bytes]) -> None:
        self._add_part(added())

    def seal(self) -> None:
        if not self._written:
            return
        try:
            self._store.put(f"{self._folder}/{COPY}{self.name}", self.read())
        except (OSError, ValueError) as error:
            report_damage(self, error)
        except StoreError as error:
            logger.warning("%s They are slower to read until `quantsweep compact` has run.", error)

    def compact(self, ended: Iterable[str] = ()) -> Compacted:
        ended, objects = set(ended), self._store.list(self._key)
        written = damaged = 0
        for file, layout in _visible(objects).items():
            try:
                sealed = COPY + file in objects and file not in objects
                written += (sealed and self._take_copy(file)) or self._join(
                    file, layout, sealed or file in ended
                )
            except ValueError as error:
                report_damage(self / file, error)
                damaged += 1
        if written:
            objects = self._store.list(self._key)
        covered = [name for layout in _visible(objects).values() for name in layout.covered]
        covered += [COPY + name for name in objects if COPY + name in objects]
        self.map(self._store.delete, [f"{self._key}/{name}" for name in covered])
        return Compacted(written, len(covered), damaged)

    def discard(self, name: str) -> None:
        if not name.startswith("/") and ".." not in PurePosixPath(name).parts:
            with suppress(StoreError):
                self._store.delete(f"{self._key}/{name}")

    def check_writable(self) -> None:
        probe = f"{self._key}/.probe"
        self._store.put(probe, b"")
        self._store.delete(probe)

    def lock(self) -> Lock:
        return Lease(self._store, self._key)

    def _add_part(self, content: bytes) -> None:
        self._written += 1  # a put that seems to fail may still arrive, so no number is used twice
        self._store.put(f"{self._folder}/{part_name(self.name, self._written)}", content)

    def _list_parts(self) -> dict[str, Listed]:
        objects = self._store.list(self._folder, self.stem)
        layout = layouts(objects).get(self.name)
        return {name: objects[name] for name in layout.parts} if layout else {}

    def _joined(self, folder: str, file: str, names: list[str]) -> bytes:
        if names == [COPY + file]:
            return self._store.get(f"{folder}/{names[0]}")
        contents = self.map(self._store.get, [f"{folder}/{name}" for name in names])
        return join(file, dict(zip(names, contents, strict=True)))

    def _take_copy(self, file: str) -> bool:
        """Stores a sealed file under its own name, unless its copy is damaged or gone."""
        try:
            rows_in(file, content := self._store.get(f"{self._key}/{COPY}{file}"))
        except (FileNotFoundError, ValueError):
            return False
        self._store.put(f"{self._key}/{file}", content)
        return True

    def _join(self, file: str, layout: Layout, ended: bool) -> bool:
        """Writes an object that covers a file's parts, and returns whether it did. Damage raises `ValueError`."""
        if layout.parts == [file] or not (ended or layout.joinable > 1):
            return False
        names = layout.parts if ended else layout.parts[: layout.joinable]
        try:
            content = self._joined(self._key, file, names)
        except FileNotFoundError:  # another process has just joined some
            now = layouts(self._store.list(self._key)).get(file)
            return ended and now is not None and now != layout and self._join(file, now, ended)
        self._store.put(f"{self._key}/{file if ended else part_name(file, layout.last, first=True)}", content)
        return True


def _visible(objects: Iterable[str]) -> dict[str, Layout]:
    """The files that a Parquet reader would see."""
    return layouts(name for name in objects if all(is_listed(step, "") for step in name.split("/") if step))


class _Blocks(AbstractBufferedFile):
    """An object that never changes, as a file that fetches only the blocks that are read."""

    def __init__(self, store: ObjectStore, key: str, successor: str, size: int) -> None:
        """A compaction may move the object to `successor`."""
        super().__init__(store, key, block_size=_BLOCK, cache_type="blockcache", size=size)
        self._successor = successor
        self._fault: StoreError | None = None

    def __exit__(self, *exception: object) -> None:
        self.close()
        if self._fault:  # pyarrow may have turned it into an error of its own, which would pass for damage
            raise self._fault

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start >= self.size:
            return b""
        try:
            with suppress(FileNotFoundError):
                return self.fs.get(self.path, start, min(end, self.size))
            return self.fs.get(self._successor, start, min(end, self.size))
        except StoreError as error:
            self._fault = error
            raise
