"""What a row says about the machine and the libraries that measured it. Imports no torch."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

LIBRARIES = ("torch", "transformers", "torchao")


def library_versions() -> dict[str, str]:
    """The versions that a stored row must match to be reused, by their columns' names."""
    return {f"{name}_version": version(name) for name in LIBRARIES}


def cpu_name() -> str:
    """The `device_name` of rows computed on this machine's CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*:\s*(.+)$", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()


def cache_dir() -> Path:
    """This node's folder for what can be made again: file hashes, statistics, compiled kernels."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantsweep"
    return Path(os.environ.get("QUANTSWEEP_CACHE") or default)
