"""Statistics on the node's disk, gathered by one worker and read by all."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.crew import in_crew
from quant.models.cached_tensors import host_copy, keep_tensors, recall_tensors
from quant.models.layers import Layer

_KEPT_BYTES = 40 * 10**9  # of statistics that are not in use: one model of 8 billion weights
_IN_USE_S = 3600
Entries = Iterator[tuple[list[Layer], Tensor]]
_INDEX = "index.json"

log = logging.getLogger("quant")


def cached_on_disk(
    key: str,
    layers: Sequence[Layer],
    device: torch.device,
    make: Callable[[], Entries],
    most_bytes: int,
    resume: Callable[[set[Layer]], Entries] | None = None,
    wanted: Set[Layer] | None = None,
) -> Entries:
    """What `make` yields, one entry at a time. It runs once for each node and key if the disk has room.

    Each entry is checked as it is read. From a missing or bad one on they are made again, by `resume` if there is
    one: given the layers of the earlier entries, it yields the later ones. An entry with no `wanted` layer may be
    left out. The iterator may hold the node's lock, so finish or drop it before asking for the same key again.
    """
    folder = Folder(key, layers)

    def rest() -> Entries:
        if resume and folder.passed:
            return resume({layer for group in folder.passed for layer in group})
        return islice(make(), len(folder.passed), None)

    while not (yield from folder.read(device, wanted)):
        if in_crew():  # the others take part, which they could not behind the lock
            make = partial(iter, list(make()))
        with folder.locked() as obstacle:
            if obstacle:
                log.warning(
                    "calibration statistics are not kept, since %s is not writable: %s",
                    folder.path.parent,
                    obstacle,
                )
            elif folder.goes_on():  # another worker has made them meanwhile
                continue
            elif folder.make_room(most_bytes):
                if (yield from folder.write(rest(), device)):
                    return
                if not folder.failed:
                    continue
        yield from ((group, value.to(device).contiguous()) for group, value in rest())
        return


class Folder:
    """One reader's way through the files of a key.

    The index names the layers of each file that is written so far, and ends in null once there are no more.
    """

    def __init__(self, key: str, layers: Sequence[Layer]) -> None:
        self.path, self._by_name = cache_dir() / "statistics" / key, {layer.name: layer for layer in layers}
        self._queue = self.path.with_name(f"queue-{key}")
        self._places = {layer.name: place for place, layer in enumerate(layers)}
        self.passed: list[list[Layer]] = []
        """The layers of each entry that was given out or left out."""
        self.failed = False
        """Whether a write has."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[OSError | None]:
        """While it waits for the folder's lock it holds the queue's, which tells the writer to hurry."""
        with contextlib.ExitStack() as held:
            with disk.locked(self._queue):
                obstacle = held.enter_context(disk.locked(self.path))
            yield obstacle

    def file(self, group: Sequence[Layer], number: int = 0) -> Path:
        """An entry's file has the number of its first layer, so that entries can be written in any order."""
        return self.path / f"{self._places[group[0].name] if group else f'other-{number}'}.safetensors"

    def groups(self) -> list[list[Layer]] | None:
        """The layers of every entry, if all have been listed."""
        if not (listed := self._listed()) or listed[-1] is not None:
            return None
        return [self._named(names) for names in listed if names is not None]

    def list_all(self, groups: Sequence[Sequence[Layer]]) -> None:
        """Writes the whole index, for entries that were written without it."""
        index = [[layer.name for layer in group] for group in groups]
        disk.keep(self.path / _INDEX, json.dumps([*index, None]).encode())

    def touch(self) -> None:
        """Marks it as in use."""
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def _named(self, names: Sequence[str]) -> list[Layer]:
        return [self._by_name[name] for name in names]

    def _listed(self) -> list[list[str] | None]:
        """The index, from the next entry on."""
        return json.loads(disk.recall(self.path / _INDEX) or "[]")[len(self.passed) :]

    def read(
        self, device: torch.device, wanted: Set[Layer] | None
    ) -> Generator[tuple[list[Layer], Tensor], None, bool]:
        """Yields the entries that are there, and returns whether those were all."""
        for names in self._listed():
            if names is None:
                return True
            self.touch()
            group = self._named(names)
            if wanted is None or not wanted.isdisjoint(group):
                if (found := recall_tensors(path := self.file(group, len(self.passed)))) is None:
                    log.warning("%s is damaged, so the calibration statistics are gathered again", path)
                    break
                yield group, found[0]["value"].to(device, copy=True)
            self.passed.append(group)
        return False

    def goes_on(self) -> bool:
        """Whether `read` would get any further."""
        if not (listed := self._listed()):
            return False
        return listed[0] is None or bool(recall_tensors(self.file(self._named(listed[0]), len(self.passed))))

    def make_room(self, most_bytes: int) -> bool:
        with contextlib.suppress(OSError):
            for draft in self.path.glob(".*"):  # a killed worker's
                shutil.rmtree(draft)
        return self.has_room(most_bytes)

    def has_room(self, most_bytes: int) -> bool:
        """Whether the disk takes what is still missing, once old statistics have made way."""
        with contextlib.suppress(OSError):
            most_bytes -= sum(file.stat().st_size for file in self.path.iterdir())
        return disk.make_room(self.path.parent, max(0, most_bytes), _KEPT_BYTES, _IN_USE_S)

    def write(
        self, entries: Entries, device: torch.device
    ) -> Generator[tuple[list[Layer], Tensor], None, bool]:
        """Writes the entries in the background, yields each as it is made, and returns whether it yielded all.

        Once another worker waits for them it only writes, or that one would wait for this one's use of them too.
        """
        index: list[list[str] | None] = [[layer.name for layer in group] for group in self.passed]
        first, yielding = len(index), True
        with disk.in_background() as submit:
            for group, value in entries:
                index = [*index, [layer.name for layer in group]]
                submit(partial(self._keep, index, host_copy(value)))
                if yielding := yielding and (len(self.passed) == first or not disk.is_locked(self._queue)):
                    yield group, value.to(device).contiguous()
                    self.passed.append(group)
                del value  # the next one needs its room
            submit(partial(self._keep, [*index, None], None))
        return yielding

    def _keep(self, index: list[list[str] | None], value: Tensor | None) -> None:
        if self.failed:
            return
        path = self.file(self._named(index[-1] or ()), len(index) - 1)
        if value is None or keep_tensors(path, {"value": value}):
            content = json.dumps(index).encode()
            disk.keep(self.path / _INDEX, content)
            if disk.recall(self.path / _INDEX) == content:
                return
        self.failed = True  # something else has filled the disk meanwhile
        shutil.rmtree(self.path, ignore_errors=True)
