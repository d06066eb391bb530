"""Pins what a trial reads, besides its model and its data, to its content."""

import functools
import hashlib
from pathlib import Path

from quant.config import EvalConfig, MethodConfig
from quant.config.catalog import method_info
from quant.config.hardware import llama_cpp_program
from quant.models.foreign import checkpoint_fingerprint
from quant.models.inputs import CHECKPOINT, TASKS, tasks_fingerprint


class Inputs:
    """The hashes of one plan. Each is taken once, however many trials read the same files."""

    def __init__(self) -> None:
        self._checkpoint = functools.cache(checkpoint_fingerprint)
        self._tasks = functools.cache(tasks_fingerprint)
        self._program = functools.cache(_program_fingerprint)

    def of(self, method: MethodConfig, eval: EvalConfig) -> dict[str, str]:
        """Returns the hashes that go into a trial's id."""
        found = {CHECKPOINT: self._checkpoint(method.path)} if method.path else {}
        if (name := method_info(method.method).program) and (fingerprint := self._program(name)):
            found[name] = fingerprint
        return found | ({TASKS: self._tasks(eval)} if eval.tasks else {})


def _program_fingerprint(name: str) -> str | None:
    path = llama_cpp_program(name)
    return path and hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
