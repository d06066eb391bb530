"""What a machine has, found without Ray or torch."""

import contextlib
import csv
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from orchestrator.jobs import Hardware
from quant.errors import DeviceError
from quant.hardware import cpu_name, library_versions

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    """One GPU. The name and memory of one that is split by MIG are unknown until a worker holds a part."""

    name: str | None
    memory_bytes: int | None


@dataclass(frozen=True)
class Machine:
    """The hardware and libraries of one node."""

    host: str
    cpu_name: str
    versions: dict[str, str]
    gpus: tuple[Gpu, ...]

    def hardware(self, device: str) -> set[Hardware]:
        """What rows measured here would say, as far as that can be known beforehand."""
        names = [gpu.name for gpu in self.gpus] if device == "cuda" else [self.cpu_name]
        return {Hardware(name, **self.versions) for name in names if name}


@dataclass
class Node:
    """A machine as the scheduler sees it."""

    name: str
    cpus: float
    gpus: float
    memory_bytes: float
    id: str = ""
    accelerators: set[str] = field(default_factory=set)
    machine: Machine | None = None


def this_machine(with_gpus: bool = True) -> Machine:
    """Looks at the machine that this runs on."""
    return Machine(socket.gethostname(), cpu_name(), library_versions(), visible_gpus() if with_gpus else ())


def local_node(with_gpus: bool = True) -> Node:
    """This machine, within the limits that a container or a batch system sets for this process."""
    machine = this_machine(with_gpus)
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
