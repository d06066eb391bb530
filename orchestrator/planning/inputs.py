"""Pins what a trial reads, besides its model and its data, to its content."""

import functools
import hashlib
from pathlib import Path

from quant.config import EvalConfig, MethodConfig
from quant.config.catalog import method_info
from quant.models.foreign import checkpoint_fingerprint
from quant.models.inputs import CHECKPOINT, TASKS, tasks_fingerprint
from quant.targets.registry import CONTAINERS


class Inputs:
    """The hashes of one plan. Each is taken once, however many trials read the same files."""

    def __init__(self) -> None:
        self._checkpoint = functools.cache(checkpoint_fingerprint)
        self._tasks = functools.cache(tasks_fingerprint)
        self._program = functools.cache(_program_fingerprint)

    def of(self, method: MethodConfig, eval: EvalConfig) -> dict[str, str]:
        """Returns the hashes that go into a trial's id."""
        found = {CHECKPOINT: self._checkpoint(method.path)} if method.path else {}
        info = method_info(method.method)
        if info.program and (fingerprint := self._program(info.program, info.export_format)):
            found[info.program] = fingerprint
        return found | ({TASKS: self._tasks(eval)} if eval.tasks else {})


def _program_fingerprint(name: str, container: str) -> str | None:
    path = CONTAINERS[container].find_program(name)
    return path and hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
