"""What every search has: a journal of its scores, a time budget, and rows for the candidates that it drops."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from orchestrator.options import RunOptions
from orchestrator.run.coordinator import Coordinator
from orchestrator.run.search.journal import Journal
from orchestrator.run.search.race import Drop
from orchestrator.spec import Search
from orchestrator.spec.selector import Selector
from orchestrator.store.manifest import Manifest
from orchestrator.tasks import Hardware, Task, WorkerInfo
from quant.config.catalog import method_info
from quant.config.trial import Trial, digest
from quant.data import ChatData, MixedData
from quant.models.inputs import work_key

# Raise it when one of the session's calls for a search changes what it returns.
SCORES_VERSION = 2
# A round's share of a whole trial's time. It only feeds the order of tasks and the time left.
ROUND_COST = 0.15


class BaseSearch(ABC):
    """Takes over some of a run's trials, and gives each a row: its measurement, or why it was pruned."""

    def __init__(self, coordinator: Coordinator, rules: Search, options: RunOptions, run: Manifest) -> None:
        self._coordinator, self._rules, self._run = coordinator, rules, run
        self._journal = Journal(options.results, run.run_id)
        if not options.force:
            self._journal.load(coordinator.cluster.hardware, options.fresh_since, options.fresh_runs)
        self._deadline: float | None = None

    @abstractmethod
    def begin(self, trials: list[Trial]) -> list[Trial]:
        """Starts the search, and returns the open trials that it has not taken over."""

    def _is_kept(self, trial: Trial) -> bool:
        about = trial.model.name, trial.dataset.name, trial.method
        return any(Selector(entry).matches(*about) for entry in self._rules.keep)

    def _in_time(self, task: Task, worker: WorkerInfo) -> bool:
        """The budget's clock starts with the first task, so that starting workers is not held against it."""
        if self._rules.budget is None:
            return True
        self._deadline = self._deadline or time.monotonic() + self._rules.budget
        if time.monotonic() < self._deadline:
            return True
        self._coordinator.monitor.note("search.budget is used up; run the same command to continue the races")
        return False

    def _question(self, trial: Trial, *details: Any) -> str:
        corpus = self._coordinator.plan.corpora[trial.dataset.name]
        assert corpus.calibration is not None
        data, reserved = corpus.calibration, corpus.reserved_for(trial.model)
        question = [SCORES_VERSION, work_key(trial), data.fingerprint, reserved, details]
        if isinstance(data, ChatData | MixedData):  # a trial that is scored on text may race on chats
            question.append(trial.model.chat_template)
        if isinstance(data, MixedData):
            question.append(data.race_windows)
        # A plug-in may compute in 16 bits without its id showing it, and older scores had rounded logits then.
        return digest([*question, "float32 logits"] if method_info(trial.method.method).plugin else question)

    def _record_drops(self, trials: Mapping[str, Trial], drops: list[Drop], hardware: Hardware) -> None:
        for drop in drops:
            evidence = json.dumps(drop.evidence, allow_nan=False, ensure_ascii=False)
            self._coordinator.recorder.prune(trials[drop.candidate], drop.reason, evidence, hardware)
