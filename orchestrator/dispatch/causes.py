"""Why a worker died, in one line, from Ray's account of it."""

import contextlib
import os
import re
import socket

from orchestrator.redact import redact
from orchestrator.tasks import Outcome, WorkerInfo

_TAIL_BYTES = 8000


def death_cause(error: Exception) -> str:
    """Returns the cause of a worker's death, without Ray's list of ids and guesses."""
    text, kind = str(error), type(error).__name__
    if kind == "OutOfMemoryError" or "running low on memory" in text:
        return "out of memory: the node ran low, and Ray ended the worker"
    if (
        re.search(r"node (has died|was terminated|died)|node.* marked dead", text, re.I)
        or kind == "NodeDiedError"
    ):
        return "its node was lost"
    if kind == "ActorUnavailableError":
        return "the connection to it was lost, with its process or its node"
    if "SYSTEM_ERROR" in text or "process has died" in text:
        return "its process ended abruptly: a crash, a signal, or the kernel's out-of-memory killer"
    return redact(text.strip().splitlines()[-1] if text.strip() else kind)[:500]


def death_outcome(error: Exception, worker: WorkerInfo) -> Outcome:
    """The outcome of a call whose worker died."""
    if (cause := death_cause(error)).startswith("out of memory"):
        return Outcome(fault="memory", error=cause, log=last_words(worker))
    return Outcome(fault="crash", error=f"the worker died: {cause}", log=last_words(worker))


def last_words(worker: WorkerInfo) -> str:
    """Returns the end of a dead worker's standard error if it ran on this machine, or else says where to find it."""
    if worker.host == socket.gethostname():
        with contextlib.suppress(OSError), open(worker.stderr_path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines(keepends=True)
            return redact("".join(line for line in lines if not re.match(r":\w+:", line)))  # Ray's markers
    return f"The worker's own output is in {worker.stderr_path} on {worker.node}.\n"
