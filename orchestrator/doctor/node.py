"""Checks a node's system, libraries, memory, disks and runtimes. It runs on that node, and imports no torch."""

import contextlib
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

import psutil

from orchestrator.doctor.findings import Finding, Status
from orchestrator.planning.machine import disk_of, local_node, visible_gpus
from orchestrator.text import count, gigabytes
from quant.config.hardware import LIBRARIES, cache_dir, cpu_name
from quant.errors import DeviceError
from quant.extras import EXTRAS
from quant.models.sources import hub_cache
from quant.targets.base import Runtime
from quant.targets.registry import CONTAINERS, RUNTIMES

Verdict = tuple[Status, str]
_WEIGHTS_BYTES, _STATISTICS_BYTES = 16e9, 33e9  # of a model of 8B, by which room is judged
_SHARED_BYTES = 1e9
_WRITTEN_BYTES = 1 << 26
_PROGRAM_SECONDS = 30
_DRIVER = Path("/sys/module/nvidia/version")


def check_node() -> list[Finding]:
    """The checks run side by side, since each may wait for a program or a disk."""
    checks: dict[str, Callable[[], Verdict]] = {
        "system": _system,
        "libraries": _libraries,
        "GPUs": _gpus,
        "host memory": _memory,
        "cache": _cache,
        "Hub cache": lambda: _room(hub_cache(), _WEIGHTS_BYTES, "weights", "HF_HUB_CACHE"),
        **{runtime.title: partial(_runtime, runtime) for runtime in RUNTIMES.values()},
    }
    with ThreadPoolExecutor(len(checks)) as threads:
        return list(threads.map(_finding, checks, checks.values()))


def _finding(name: str, check: Callable[[], Verdict]) -> Finding:
    try:
        return Finding(name, *check()).cleaned()
    except Exception as error:  # noqa: BLE001 - a broken machine is what the report is for
        cause = str(error) if isinstance(error, DeviceError) else f"{type(error).__name__}: {error}"
        return Finding(name, "failed", cause).cleaned()


def _system() -> Verdict:
    cores = count(int(local_node(with_gpus=False).cpus), "core")
    return "ok", f"{platform.platform()}, Python {platform.python_version()}, {cores} of {cpu_name()}"


def _libraries() -> Verdict:
    found = [f"{name} {version(name)}" for name in (*LIBRARIES, "ray")]
    for name in ("triton", "quantsweep", *(module for modules in EXTRAS.values() for module in modules)):
        with contextlib.suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return "ok", ", ".join(found)


def _gpus() -> Verdict:
    if not (names := [gpu.name or "unknown or split by MIG" for gpu in visible_gpus()]):
        hidden = " within CUDA_VISIBLE_DEVICES" * ("CUDA_VISIBLE_DEVICES" in os.environ)
        return "absent", f"nvidia-smi shows none{hidden}" if shutil.which("nvidia-smi") else "no nvidia-smi"
    kinds = [f"{names.count(name)} × {name}" for name in dict.fromkeys(names)]
    return "ok", ", ".join(kinds + ([f"driver {_DRIVER.read_text()}"] if _DRIVER.exists() else []))


def _memory() -> Verdict:
    total = local_node(with_gpus=False).memory_bytes
    free = min(total, psutil.virtual_memory().available)
    found = f"{gigabytes(free)} of {gigabytes(total)} is free"
    if (shared := Path("/dev/shm")).exists() and (size := shutil.disk_usage(shared).total) < _SHARED_BYTES:
        return (
            "warning",
            f"{found}, but Ray's objects get only {gigabytes(size)} of {shared}; raise --shm-size",
        )
    if free < _WEIGHTS_BYTES:
        return "warning", f"{found}, and the weights of an 8B model take {gigabytes(_WEIGHTS_BYTES)}"
    return "ok", found


def _room(folder: Path, needed: float, content: str, variable: str) -> Verdict:
    if (disk := disk_of(folder)) is None:
        return "ok", f"{folder} does not tell its room"
    found = f"{folder} has {gigabytes(disk.free_bytes)} free"
    if disk.free_bytes < needed:
        return (
            "warning",
            f"{found}, and the {content} of an 8B model take {gigabytes(needed)}; set {variable}",
        )
    return "ok", found


def _cache() -> Verdict:
    folder, content = cache_dir(), os.urandom(_WRITTEN_BYTES)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            start = time.perf_counter()
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            rate = _WRITTEN_BYTES / (time.perf_counter() - start)
    except OSError as error:
        return (
            "warning",
            f"{folder} cannot be written ({error.strerror}), so work is repeated; set QUANTSWEEP_CACHE",
        )
    status, found = _room(folder, _STATISTICS_BYTES, "statistics", "QUANTSWEEP_CACHE")
    return status, f"writes {rate / 1e6:,.0f} MB/s; {found}"


def _runtime(runtime: Runtime) -> Verdict:
    """A program of this Python is known by its package, since starting it may take a minute."""
    container, command = CONTAINERS[runtime.container], runtime.command[0]
    program = container.find_program(command)
    beside = Path(sysconfig.get_path("scripts"), command)
    for point in entry_points(group="console_scripts", name=command):
        if point.dist and (program is None or Path(program).resolve() == beside.resolve()):
            return "ok", f"{point.dist.name} {point.dist.version}"
    if program is None:
        return "absent", f"{command} is not found; exports for it are written all the same"
    try:
        done = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_PROGRAM_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "warning", f"{program} does not start: {error}"
    lines = done.stdout.strip().splitlines() or [f"it exits with {done.returncode}"]
    if done.returncode:
        return "warning", f"{program} --version fails: {lines[-1][:200]}"
    found = f"{program}, {next((line for line in lines if line.startswith('version')), lines[-1])[:200]}"
    others = [
        runtime.timer and runtime.timer[0],
        *(each.get("program") for each in container.methods.values()),
    ]
    if missing := [name for name in others if name and not container.find_program(name)]:
        return "warning", f"{found}, but without {' or '.join(missing)}"
    return "ok", found
