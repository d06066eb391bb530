"""Pins what a trial reads, besides its model and its data, to its content."""

import functools

from quant.config import EvalConfig, MethodConfig
from quant.models.foreign.source import checkpoint_fingerprint
from quant.models.inputs import CHECKPOINT, TASKS, tasks_fingerprint


class Inputs:
    """The hashes of one plan. Each is taken once, however many trials read the same files."""

    def __init__(self) -> None:
        self._checkpoint = functools.cache(checkpoint_fingerprint)
        self._tasks = functools.cache(tasks_fingerprint)

    def of(self, method: MethodConfig, eval: EvalConfig) -> dict[str, str]:
        """Returns the hashes that go into a trial's id."""
        found = {CHECKPOINT: self._checkpoint(method.path)} if method.path else {}
        return found | ({TASKS: self._tasks(eval)} if eval.tasks else {})
