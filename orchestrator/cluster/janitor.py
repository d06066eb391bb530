"""Cleans up after a private Ray, even when its driver is killed. Run as a script, with Ray's folder.

It reads process ids, one a line, until the driver closes the pipe or dies. Then it ends those processes and
their children, and removes the folder.
"""

import contextlib
import shutil
import sys
import time

import psutil


def with_children(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Each process, and those that it has started."""
    found = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def has_ended(process: psutil.Process) -> bool:
    """Whether the process has ended. A zombie has, since only its parent can remove it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def main(folder: str) -> None:
    """Waits for the driver's end, and cleans up."""
    watched = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.Error):
            # A Process remembers when it started, so one whose id is given out again is left alone.
            watched.append(psutil.Process(int(line)))
    processes = with_children(watched)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    while not all(map(has_ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
