"""Finds a machine's cores, memory, disks and GPUs without Ray or torch."""

import contextlib
import csv
import os
import shutil
import socket
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from orchestrator.tasks import Hardware
from quant.config.hardware import cache_dir, cpu_name, library_versions
from quant.config.model import ResolvedModel
from quant.errors import DeviceError
from quant.models.sources import bytes_to_download, hub_cache

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    """One GPU. The name and memory of one that is split by MIG are unknown until a worker holds a part."""

    name: str | None
    memory_bytes: int | None


@dataclass(frozen=True)
class Disk:
    """A cache folder, and the room that is left for it."""

    path: str
    free_bytes: int
    volume: int
    """Folders on the same volume share their room."""


@dataclass(frozen=True)
class Machine:
    """The hardware and libraries of one node, its two caches, and what it has yet to download."""

    host: str
    cpu_name: str
    versions: dict[str, str]
    gpus: tuple[Gpu, ...]
    hub: Disk | None = None
    statistics: Disk | None = None
    """What this folder already holds counts as free room, since it is either used again or removed."""
    downloads: dict[str, int] = field(default_factory=dict)
    """These are the bytes still to download, by the model's fingerprint."""

    def hardware(self, device: str) -> set[Hardware]:
        """Returns the hardware that rows measured here would record, as far as that is known beforehand."""
        names = [gpu.name for gpu in self.gpus] if device == "cuda" else [self.cpu_name]
        return {Hardware(name, **self.versions) for name in names if name}


@dataclass
class Node:
    """A machine with the resources that workers can reserve on it."""

    name: str
    cpus: float
    gpus: float
    memory_bytes: float
    id: str = ""
    accelerators: set[str] = field(default_factory=set)
    machine: Machine | None = None


def this_machine(with_gpus: bool = True, models: Collection[ResolvedModel] = ()) -> Machine:
    """Looks at the machine that this runs on, and at its room for these models."""
    gpus = visible_gpus() if with_gpus else ()
    downloads = {model.fingerprint: bytes_to_download(model) for model in models}
    statistics, held = cache_dir() / "statistics", 0
    with contextlib.suppress(OSError):  # a worker may be removing some
        held = sum(path.stat().st_size for path in statistics.glob("*/*"))
    disks = disk_of(hub_cache()) if any(downloads.values()) else None, disk_of(statistics, held)
    return Machine(socket.gethostname(), cpu_name(), library_versions(), gpus, *disks, downloads)


def disk_of(folder: Path, reclaimable: int = 0) -> Disk | None:
    """Returns the room for a folder, which need not exist yet, or None if that cannot be found out."""
    for existing in (folder, *folder.parents):
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(existing)
            # Some network file systems report a size of 0.
            return (
                Disk(str(folder), usage.free + reclaimable, existing.stat().st_dev) if usage.total else None
            )
    return None


def local_node(with_gpus: bool = True, models: Collection[ResolvedModel] = ()) -> Node:
    """This machine, within the limits that a container or a batch system sets for this process."""
    machine = this_machine(with_gpus, models)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = psutil.virtual_memory().total
    for folder in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (folder / "cpu.max").read_text().split()
            cpus = min(cpus, max(1, int(quota) // int(period)))
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int((folder / "memory.max").read_text()))
    return Node(machine.host, cpus, len(machine.gpus), memory, machine=machine)


def _cgroups() -> list[Path]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [_CGROUP / folder for folder in (own, *own.parents)]
    return []


def visible_gpus() -> tuple[Gpu, ...]:
    """The GPUs that `nvidia-smi` lists, narrowed by CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles") or not (program := shutil.which("nvidia-smi")):
        return ()
    query = ["--query-gpu=index,uuid,name,memory.total,mig.mode.current", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run([program, *query], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        if not any(Path("/dev").glob("nvidia[0-9]*")):
            return ()
        cause = (getattr(error, "stdout", None) or str(error)).strip()
        raise DeviceError(
            f"{socket.gethostname()} has a GPU, but nvidia-smi fails: {cause}. Repair the driver, "
            "or set resources.device to cpu"
        ) from None
    listed = {}
    for index, uuid, name, mebibytes, mig in csv.reader(
        answer.stdout.strip().splitlines(), skipinitialspace=True
    ):
        whole = mig != "Enabled"
        memory = int(mebibytes) * 2**20 if whole and mebibytes.isdecimal() else None
        listed[index, uuid] = Gpu(name if whole else None, memory)
    if visible is None:
        return tuple(listed.values())
    if len(set(listed.values())) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA numbers unlike GPUs fastest first, so only a UUID says which one is meant.
        listed = {("", uuid): gpu for (_, uuid), gpu in listed.items()}
    return tuple(
        next((gpu for (index, uuid), gpu in listed.items() if _names(entry, index, uuid)), Gpu(None, None))
        for entry in visible.split(",")
    )


def _names(entry: str, index: str, uuid: str) -> bool:
    entry = entry.strip()
    return entry == index or (entry.startswith("GPU-") and uuid.startswith(entry))
