"""Describes the machine and the libraries that measure a row. This module does not import torch."""

import contextlib
import functools
import os
import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

LIBRARIES = ("torch", "transformers", "torchao")


def library_versions() -> dict[str, str]:
    """Returns the library versions that a stored row must match to be reused, keyed by column name."""
    return {f"{name}_version": version(name) for name in LIBRARIES}


def cpu_name() -> str:
    """Returns the `device_name` of rows that are computed on this machine's CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*:\s*(.+)$", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()


def cache_dir() -> Path:
    """Returns this node's folder for what can be made again, such as file hashes, statistics and compiled kernels."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantsweep"
    return Path(os.environ.get("QUANTSWEEP_CACHE") or default)


def writable_cache(name: str) -> Path:
    """Returns a folder of the cache for files that work needs. If it cannot be written, it is a temporary one."""
    with contextlib.suppress(OSError):
        (folder := cache_dir() / name).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_stand_in().name)


@functools.cache
def _stand_in() -> tempfile.TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="quantsweep-")
