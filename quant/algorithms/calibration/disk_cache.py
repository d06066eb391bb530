"""Statistics on the node's disk, gathered by one worker and read by all."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.models.cached_tensors import keep_tensors, recall_tensors
from quant.models.layers import Layer

_KEPT_BYTES = 40 * 10**9  # of statistics that are not in use: one model of 8 billion weights
_IN_USE_S = 3600
Entries = Iterator[tuple[list[Layer], Tensor]]
_INDEX = "index.json"

log = logging.getLogger("quant")


class _DamagedError(Exception):
    """The cached file at this path is not what was written."""


def cached_on_disk(
    key: str, layers: Sequence[Layer], device: torch.device, make: Callable[[], Entries], most_bytes: int
) -> Entries:
    """What `make` yields, one entry at a time. It runs once for each node and key if the disk has room.

    Each entry is checked as it is read. After a bad one the folder is made again, and reading goes on from there.
    """
    folder = cache_dir() / "statistics" / key
    by_name, given = {layer.name: layer for layer in layers}, 0
    for after_damage in (False, True):
        with disk.locked(folder) as obstacle:
            if obstacle:
                log.warning(
                    "calibration statistics are not kept, since %s is not writable: %s",
                    folder.parent,
                    obstacle,
                )
                break
            # Another worker may have mended it meanwhile.
            if not (folder / _INDEX).exists() or (after_damage and not _is_whole(folder, given)):
                shutil.rmtree(folder, ignore_errors=True)  # with what a killed worker left
                if disk.make_room(folder.parent, most_bytes, _KEPT_BYTES, _IN_USE_S):
                    _write(folder, make())
                if not (folder / _INDEX).exists():
                    break
        try:
            for names, value in _read(folder, given):
                yield [by_name[name] for name in names], value.to(device, copy=True)
                given += 1
            return
        except _DamagedError as error:
            log.warning(
                "%s is damaged or of an earlier release, so the calibration statistics are gathered again",
                error,
            )
    yield from islice(make(), given, None)


def _read(folder: Path, start: int) -> Iterator[tuple[list[str], Tensor]]:
    if (index := disk.recall(folder / _INDEX)) is None:
        raise _DamagedError(folder / _INDEX)
    for number, names in islice(enumerate(json.loads(index)), start, None):
        with contextlib.suppress(OSError):
            os.utime(folder)
        if (found := recall_tensors(path := folder / f"{number}.safetensors")) is None:
            raise _DamagedError(path)
        yield names, found[0]["value"]


def _is_whole(folder: Path, start: int) -> bool:
    try:
        for _ in _read(folder, start):
            pass
    except _DamagedError:
        return False
    return True


def _write(folder: Path, entries: Entries) -> None:
    groups = []
    for number, (group, value) in enumerate(entries):
        if not keep_tensors(folder / f"{number}.safetensors", {"value": value.cpu().contiguous()}):
            shutil.rmtree(folder, ignore_errors=True)  # something else has filled the disk meanwhile
            return
        groups.append([layer.name for layer in group])
    disk.keep(folder / _INDEX, json.dumps(groups).encode())  # written last: a folder without it is unfinished
