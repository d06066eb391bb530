"""The loop of every search. It answers what a search asks from the journal or by tasks, and decides nothing."""

import json
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

from orchestrator.options import RunOptions
from orchestrator.planning.workload import Stage
from orchestrator.run.agenda import pair_of
from orchestrator.run.coordinator import Coordinator, sibling_key
from orchestrator.run.search.journal import Journal
from orchestrator.run.search.race import Drop
from orchestrator.spec import Search
from orchestrator.store.manifest import Manifest
from orchestrator.tasks import Call, Outcome, Task, WorkerInfo
from quant.config.catalog import method_info
from quant.config.trial import Trial, digest
from quant.data import ChatData, MixedData
from quant.models.inputs import work_key

# Raise it when one of the session's calls for a search changes what it returns.
SCORES_VERSION = 2
# Each call's share of a whole trial's time. It only feeds the order of tasks and the time left.
_COSTS = {"forecast": 2.0, "screen": 0.15, "race": 0.15, "validate": 0.85}
# The calls that estimate several candidates at once, by their names in a message.
_ESTIMATES = {"forecast": "forecasting", "screen": "screening"}

Steps = Generator[list[Task], None, Any]
"""A search in progress. It goes on once all the tasks that it has yielded have ended."""


class Loop:
    """Runs the searches of one run. Each goes on by itself, as its scores come in."""

    def __init__(self, coordinator: Coordinator, rules: Search, options: RunOptions, run: Manifest) -> None:
        self.coordinator, self.rules, self.run = coordinator, rules, run
        self.journal = Journal(options.results, run.run_id)
        if not options.force:
            self.journal.load(coordinator.cluster.hardware, options.fresh_since, options.fresh_runs)
        self.submitted: set[str] = set()
        """The work keys of the trials that were sent to be scored in full."""
        self._open: dict[Group, Steps] = {}
        self._deadline: float | None = None

    def start(self, trials: dict[str, Trial], search: Callable[["Group"], Steps]) -> None:
        """Lets the search give each of these trials a row: its measurement, or why it was pruned."""
        group = Group(self, trials)
        self._open[group] = search(group)
        self.advance(group)

    def advance(self, group: "Group") -> None:
        """Goes on to the group's next step that the journal does not answer."""
        tasks = next((tasks for tasks in self._open[group] if tasks), [])
        group.outstanding = len(tasks)
        if not tasks:
            del self._open[group]
        self.coordinator.submit(tasks)
        leaders = [each.trials[each.alive[0]] for each in self._open if each.alive]
        cost = self.rules.finalists * sum(map(self.coordinator.estimator.cost, leaders))
        self.coordinator.expect(sum(len(each.alive) for each in self._open), cost)

    def in_time(self) -> bool:
        """The budget's clock starts with the first task, so that starting workers is not held against it."""
        if self.rules.budget is None:
            return True
        self._deadline = self._deadline or time.monotonic() + self.rules.budget
        if time.monotonic() < self._deadline:
            return True
        self.coordinator.monitor.note("search.budget is used up; run the same command to continue the races")
        return False

    def question(self, trial: Trial, *details: Any) -> str:
        """The hash under which the journal keeps an answer."""
        corpus = self.coordinator.plan.corpora[trial.dataset.name]
        assert corpus.calibration is not None
        data, reserved = corpus.calibration, corpus.reserved_for(trial.model)
        question = [SCORES_VERSION, work_key(trial), data.fingerprint, reserved, details]
        if isinstance(data, ChatData | MixedData):  # a trial that is scored on text may race on chats
            question.append(trial.model.chat_template)
        if isinstance(data, MixedData):
            question.append(data.race_windows)
        # A plug-in may compute in 16 bits without its id showing it, and older scores had rounded logits then.
        return digest([*question, "float32 logits"] if method_info(trial.method.method).plugin else question)


class Group:
    """The trials that compete in one search, by the names that messages and evidence use."""

    def __init__(self, loop: Loop, trials: dict[str, Trial]) -> None:
        self._loop, self._coordinator = loop, loop.coordinator
        self.trials, self.rules, self.run = trials, loop.rules, loop.run
        self.first = next(iter(trials.values()))
        self.alive = list(trials)
        """Workers are kept for these. The search takes out those that it drops, and the loop those that fail."""
        self.tuned_from: dict[str, str] = {}
        """A tuned version follows the weights that it starts from."""
        self.kept: set[str] = set()
        self.outstanding = 0
        self._agenda = self._coordinator.monitor.agenda
        self._raced: set[str] = set()
        self._hardware = self._coordinator.cluster.fallback_hardware()
        self._holders: dict[str, WorkerInfo] = {}
        self._measured: set[str] = set()

    def ask(
        self, call: Call, batches: Iterable[Sequence[str]], *windows: int, needed: bool = False
    ) -> Generator[list[Task], None, dict[str, Any]]:
        """Yields a task for each batch of candidates, and returns their answers. A missing answer is None.

        What is `needed` is computed even after the budget is used up.
        """
        batches, known = list(batches), self._loop.journal.answers
        details = (call, *windows) if self.rules.has_goal else windows
        asked = {name: self._loop.question(self.trials[name], *details) for each in batches for name in each}
        tasks = []
        for batch in filter(None, batches):
            stage: Stage = "forecast"
            if call != "forecast":
                stage = "tune" if batch[0] in self.tuned_from else "race"
                self._raced.update(batch)
            if questions := {name: asked[name] for name in batch if asked[name] not in known}:
                task = self._task(call, questions, windows, needed)
                tasks.append(self._agenda.add(stage, task, held=bool(task.follows)))
            else:
                self._agenda.stored(stage, self.trials[batch[0]])
        yield tasks
        answers = {}
        for name, question in asked.items():
            answers[name], self._hardware = known.get(question, (None, self._hardware))
        return answers

    def measure(self, names: Iterable[str]) -> None:
        """Scores these candidates in full, so that they are never pruned."""
        tasks = []
        for name in names:
            trial = self.trials[name]
            stage: Stage = "baseline" if name in self.kept - self._raced else "test"
            if self._coordinator.recorder.is_open(trial) and work_key(trial) not in self._loop.submitted:
                self._loop.submitted.add(work_key(trial))
                tasks.append(self._coordinator.measure(trial, self._holder(name), stage))
            elif name not in self._measured:
                self._agenda.stored(stage, trial)
            self._measured.add(name)
        self._coordinator.submit(tasks)

    def limit(self, **most: int) -> None:
        """Tells the agenda that at most so many more tasks will come in each of these stages."""
        self._agenda.limit(pair_of(self.first), **most)

    def prune(self, drops: Iterable[Drop]) -> None:
        """Gives each dropped candidate its row."""
        for drop in drops:
            if drop.candidate not in self._measured:
                trial = self.trials[drop.candidate]
                evidence = json.dumps(drop.evidence, allow_nan=False, ensure_ascii=False)
                self._coordinator.recorder.prune(trial, drop.reason, evidence, self._hardware)

    def say(self, text: str) -> None:
        """Reports progress, after the group's model and dataset."""
        self._coordinator.monitor.say(f"{self.first.model.name} {self.first.dataset.name}{text}")

    def warn(self, text: str) -> None:
        """Gives a warning that the run's manifest keeps."""
        self._coordinator.monitor.note(text)

    def _holder(self, name: str) -> WorkerInfo | None:
        return self._holders.get(name) or self._holders.get(self.tuned_from.get(name, name))

    def _task(self, call: Call, questions: Mapping[str, str], windows: tuple[int, ...], needed: bool) -> Task:
        def done(task: Task, outcome: Outcome) -> None:
            if outcome.fault != "unwanted":
                self._take(questions, task, outcome)
            self.outstanding -= 1
            if not self.outstanding:
                self._loop.advance(self)

        trials = tuple(self.trials[name] for name in questions)
        cost = _COSTS[call] * self._coordinator.estimator.cost(trials[0])
        task = Task(call, trials[0], done, trials if call in _ESTIMATES else windows, cost)
        task.follows = self._holder(next(iter(questions)))
        if call == "race" and not task.follows:
            task.fit_key = sibling_key(task.trial)
        if call != "forecast":  # the budget starts after it
            task.wanted = lambda task, worker: self._loop.in_time() or needed
        return task

    def _take(self, questions: Mapping[str, str], task: Task, outcome: Outcome) -> None:
        """Keeps a task's answers, or deals with its failure."""
        name, estimating = next(iter(questions)), _ESTIMATES.get(task.call)
        if outcome.worker and not outcome.fault:
            answers = outcome.value if estimating else [outcome.value]
            for question, answer in zip(questions.values(), answers, strict=True):
                self._loop.journal.add(question, answer, outcome.worker.hardware)
            if not estimating:
                self._holders[name] = outcome.worker
        elif estimating:
            self.warn(f"{estimating} failed, so all candidates race: {outcome.error}")
        else:
            self.alive[:] = [other for other in self.alive if other != name]
            if outcome.fault in ("input", "error"):  # a full trial gives it its true status
                self.warn(f"a candidate could not be raced: {outcome.error}")
                self.measure([name])
            elif name not in self._measured:
                self._coordinator.record(task, outcome)
