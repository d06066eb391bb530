"""Tells whether other programs kept the machine busy while a file was timed."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

from quant.errors import UnsupportedError

_SPARE_SHARE, _SPARE_CORES = 0.1, 0.25  # others may use this much of the machine, or of one core
_TICKS = 0.1  # seconds that the system's coarse counters may be off by


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Raises `UnsupportedError` after a block during which others used the CPU. Our own children do not count."""
    started, before = time.monotonic(), _others_seconds()
    yield
    used, seconds = _others_seconds() - before, time.monotonic() - started
    if used > _TICKS + seconds * max(_SPARE_CORES, _SPARE_SHARE * (os.cpu_count() or 1)):
        raise UnsupportedError(f"other programs kept {used / seconds:.1f} cores busy meanwhile")


def _others_seconds() -> float:
    """A virtual machine's stolen time counts too."""
    machine = psutil.cpu_times()
    busy = sum(getattr(machine, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
    return busy - sum(os.times()[:4])
