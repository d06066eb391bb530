"""Statistics on the node's disk, gathered by one worker and read by all."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant.config.hardware import cache_dir
from quant.models.layers import Layer

_KEPT_BYTES = 40 * 10**9  # of statistics that are not in use: one model of 8 billion weights
_SPARE_BYTES = 2 * 10**9  # left free on the disk
_IN_USE_S = 3600
Entries = Iterator[tuple[list[Layer], Tensor]]


def cached_on_disk(
    key: str, layers: Sequence[Layer], device: torch.device, make: Callable[[], Entries], most_bytes: int
) -> Entries:
    """What `make` yields, one entry at a time. It runs once for each node and key if the disk has room."""
    folder = cache_dir() / "statistics" / key
    index = folder / "index.json"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not index.exists():
            shutil.rmtree(folder, ignore_errors=True)  # what a killed worker left
            _make_room(folder.parent)
            if shutil.disk_usage(folder.parent).free >= most_bytes + _SPARE_BYTES:
                _write(index, make())
    if not index.exists():
        yield from make()
        return
    by_name = {layer.name: layer for layer in layers}
    for number, group_names in enumerate(json.loads(index.read_text())):
        os.utime(folder)
        value = load_file(folder / f"{number}.safetensors")["value"]
        yield [by_name[name] for name in group_names], value.to(device, copy=True)


def _write(index: Path, entries: Entries) -> None:
    try:
        index.parent.mkdir()
        names = []
        for number, (group, value) in enumerate(entries):
            save_file({"value": value.cpu().contiguous()}, index.with_name(f"{number}.safetensors"))
            names.append([layer.name for layer in group])
        draft = index.with_suffix(".part")
        draft.write_text(json.dumps(names))
        draft.replace(index)  # written last: a folder without it is unfinished
    except (OSError, SafetensorError):  # something else has filled the disk meanwhile
        shutil.rmtree(index.parent, ignore_errors=True)


def _make_room(root: Path) -> None:
    """Removes what was used longest ago, but nothing that a running trial may be reading."""
    kept = 0
    with contextlib.suppress(FileNotFoundError):  # another worker is doing the same
        for folder in sorted(filter(Path.is_dir, root.iterdir()), key=lambda path: -path.stat().st_mtime):
            kept += sum(file.stat().st_size for file in folder.iterdir())
            if kept > _KEPT_BYTES and time.time() - folder.stat().st_mtime > _IN_USE_S:
                (folder / "index.json").unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
