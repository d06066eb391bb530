"""Statistics on the node's disk, gathered by one worker and read by all."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant.config.hardware import cache_dir
from quant.models.layers import Layer

_KEPT_BYTES = 40 * 10**9  # of statistics that are not in use: one model of 8 billion weights
_SPARE_BYTES = 2 * 10**9  # left free on the disk
_IN_USE_S = 3600
Entries = Iterator[tuple[list[Layer], Tensor]]
_INDEX = "index.json"

log = logging.getLogger("quant")


class _DamagedError(Exception):
    """A cached file is not what was written."""


def cached_on_disk(
    key: str, layers: Sequence[Layer], device: torch.device, make: Callable[[], Entries], most_bytes: int
) -> Entries:
    """What `make` yields, one entry at a time. It runs once for each node and key if the disk has room.

    Each entry is checked as it is read. After a bad one the folder is made again, and reading goes on from there.
    """
    folder = cache_dir() / "statistics" / key
    by_name, given = {layer.name: layer for layer in layers}, 0
    for after_damage in (False, True):
        with contextlib.ExitStack() as held:
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder.with_suffix(".lock")))
            except OSError as error:
                log.warning(
                    "calibration statistics are not kept, since %s is not writable: %s", folder.parent, error
                )
                break
            # Another worker may have mended it meanwhile.
            if not (folder / _INDEX).exists() or (after_damage and not _is_whole(folder, given)):
                shutil.rmtree(folder, ignore_errors=True)  # with what a killed worker left
                _make_room(folder.parent)
                if shutil.disk_usage(folder.parent).free >= most_bytes + _SPARE_BYTES:
                    _write(folder, make())
                if not (folder / _INDEX).exists():
                    break
        try:
            for names, value in _read(folder, given):
                yield [by_name[name] for name in names], value.to(device, copy=True)
                given += 1
            return
        except _DamagedError as error:
            log.warning("%s, so the calibration statistics are gathered again", error)
    yield from islice(make(), given, None)


def _checksum(folder: Path, description: object, value: Tensor | None = None) -> str:
    total = xxhash.xxh3_64(json.dumps([folder.name, description]).encode())
    if value is not None:
        total.update(f"{value.dtype}{list(value.shape)}".encode())
        if value.numel():
            total.update(value.detach().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def _read(folder: Path, start: int) -> Iterator[tuple[list[str], Tensor]]:
    path = folder / _INDEX
    try:
        index = json.loads(path.read_bytes())
        if index["checksum"] != _checksum(folder, index["groups"]):
            raise ValueError("its checksum differs")
        for number, names in islice(enumerate(index["groups"]), start, None):
            with contextlib.suppress(OSError):
                os.utime(folder)
            with safe_open(path := folder / f"{number}.safetensors", "pt") as file:
                value, expected = file.get_tensor("value"), file.metadata()["checksum"]
            if expected != _checksum(folder, [number, names], value):
                raise ValueError("its checksum differs")
            yield names, value
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise _DamagedError(f"{path} is damaged or of an earlier release ({error})") from error


def _is_whole(folder: Path, start: int) -> bool:
    try:
        for _ in _read(folder, start):
            pass
    except _DamagedError:
        return False
    return True


def _write(folder: Path, entries: Entries) -> None:
    try:
        folder.mkdir()
        groups = []
        for number, (group, value) in enumerate(entries):
            names, value = [layer.name for layer in group], value.cpu().contiguous()
            checksum = _checksum(folder, [number, names], value)
            save_file({"value": value}, folder / f"{number}.safetensors", {"checksum": checksum})
            groups.append(names)
        draft = folder / "index.part"
        draft.write_text(json.dumps({"groups": groups, "checksum": _checksum(folder, groups)}))
        draft.replace(folder / _INDEX)  # written last: a folder without it is unfinished
    except (OSError, SafetensorError):  # something else has filled the disk meanwhile
        shutil.rmtree(folder, ignore_errors=True)


def _make_room(root: Path) -> None:
    """Removes what was used longest ago, but nothing that a running trial may be reading."""
    kept = 0
    with contextlib.suppress(OSError):  # another worker is doing the same, or the files are another user's
        for folder in sorted(filter(Path.is_dir, root.iterdir()), key=lambda path: -path.stat().st_mtime):
            kept += sum(file.stat().st_size for file in folder.iterdir())
            if kept > _KEPT_BYTES and time.time() - folder.stat().st_mtime > _IN_USE_S:
                (folder / _INDEX).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
