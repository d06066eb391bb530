"""The plan that a search with a goal shows: its stages, how far each is, and the time left."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from orchestrator.planning.workload import Passes, Stage, Workload, wall_seconds
from orchestrator.tasks import Outcome, Task
from orchestrator.text import count, describe, describe_progress, rough_duration
from quant.config.measurement import Progress
from quant.config.trial import Trial

Pair = tuple[str, str]
"""The names of a search's model and dataset."""

_TASK_SECONDS = 1.0  # however small the model is
_TRUST = 0.05  # the guessed pace counts as if this share of all the work had been timed at it
_LEAST_LEFT = 0.05  # of a running task
_ON_DISK = ("sensitivities", "Hessians")  # a node that has these skips them, which says nothing of its pace


def pair_of(trial: Trial) -> Pair:
    return trial.model.name, trial.dataset.name


def about(seconds: float) -> str:
    """
    >>> about(3.2), about(1300)
    ('about 4 s', 'about 20 minutes')
    """
    return f"about {rough_duration(seconds) if seconds > 59 else f'{math.ceil(seconds)} s'}"


def describe_pass(progress: Progress | None) -> str:
    """What a task is doing. Calibration names each pass that it computes."""
    if progress and progress.phase == "calibration" and not progress.detail:
        return "reading statistics"
    return describe_progress(*progress) if progress else ""


class StageProgress(NamedTuple):
    """One line of the plan."""

    name: Stage
    share: float
    amount: str
    state: str


@dataclass
class _Job:
    """A task, with what it was expected to cost and what has been seen of it."""

    stage: Stage
    passes: Passes
    tables: int = 1
    """So many tables of the formats' errors are expected, which are worked out one after another."""
    table: int = 1
    in_table: float = 0.0
    seen: dict[str, float] = field(default_factory=dict)
    """The share of each pass that is known to be done."""
    number: int = 0
    """It is 0 until the task ends, and then its place among those of its stage."""
    seconds: float | None = None
    """What it took, if it went well."""

    @property
    def cost(self) -> float:
        return _TASK_SECONDS + sum(self.passes.values())

    def behind(self) -> tuple[float, float]:
        """The cost of what is behind it, and of the part of that which it has computed."""
        places = [place for place, name in enumerate(self.passes) if name in self.seen]
        reached = len(self.passes) if self.number else max(places, default=0)
        behind = computed = _TASK_SECONDS if self.number or places else 0.0
        for place, (name, cost) in enumerate(self.passes.items()):
            # The errors of the formats are worked out between one Hessian and the next.
            going_on = place >= reached or (name in _ON_DISK and name in self.seen and not self.number)
            share = self.seen.get(name, 0.0) if going_on else 1.0
            behind += share * cost
            computed += share * cost * (name in self.seen or name not in _ON_DISK)
        return behind, computed


class Agenda:
    """It counts candidates and never rows. In a run without a goal it stays empty."""

    def __init__(self) -> None:
        self.candidates = 0
        self.crew = 0
        """So many workers share each task, unless it is 0."""
        self.stages: list[Stage] = []
        """Those that are shown, once the plan is announced."""
        self._workloads: dict[Pair, Workload] = {}
        self._ahead: dict[Stage, Counter[Pair]] = {stage: Counter() for stage in get_args(Stage)}
        self._stored: Counter[Stage] = Counter()
        self._ended: Counter[Stage] = Counter()
        self._jobs: dict[Task, _Job] = {}

    def foresee(self, pair: Pair, candidates: int, workload: Workload) -> None:
        """Adds a search. Its stages have the guessed numbers of tasks until it knows better."""
        self.candidates += candidates
        self._workloads[pair] = workload
        for stage, tasks in workload.tasks.items():
            self._ahead[stage][pair] = tasks

    def limit(self, pair: Pair, **most: int) -> None:
        """Says that at most so many more tasks will come in each of these stages."""
        for stage, ahead in self._ahead.items():
            ahead[pair] = min(ahead[pair], most.get(stage, ahead[pair]))

    def stored(self, stage: Stage, trial: Trial) -> None:
        """Counts a task that an earlier run has done."""
        self._stored[stage] += 1
        self._came(stage, trial)

    def add(self, stage: Stage, task: Task, held: bool = True) -> Task:
        """Follows a task to its end. `held` is as in `Workload.passes`."""
        if not self.candidates:
            return task
        workload, done = self._workloads.get(pair_of(task.trial)), task.done
        passes: Passes = workload.passes(stage, task.trial, held) if workload else {"eval": task.cost}
        job = self._jobs[task] = _Job(stage, passes, max(1, workload.tables) if workload else 1)
        self._came(stage, task.trial)

        def ended(task: Task, outcome: Outcome) -> None:
            self._ended[stage] += 1
            job.number = self._stored[stage] + self._ended[stage]
            if not outcome.error and not outcome.fault:
                job.seconds = (outcome.seconds or 0.0) + outcome.helped_seconds
            done(task, outcome)

        task.done = ended
        return task

    def announce(self) -> str:
        """Settles which stages are shown, and returns them as a sentence. The texts to write must have been added."""
        self._ahead["write"].clear()
        self.stages = [stage for stage in self._ahead if self._total(stage)]
        parts = (
            f"{stage} ({self._amount(stage)}{', stored' * (self._stored[stage] == self._total(stage))})"
            for stage in self.stages
        )
        return f"plan: {', '.join(parts)}"

    def see(self, task: Task, progress: Progress | None) -> str:
        """Notes how far a running task is, and returns that in words."""
        words = describe_pass(progress)
        if (job := self._jobs.get(task)) and progress and progress.total:
            name, share = progress.detail or progress.phase, progress.done / progress.total
            if name == "errors of the formats":
                job.table, job.in_table = job.table + (share < job.in_table), share
                share = (job.table - 1 + share) / job.tables
                words += f", table {job.table}" * (job.table > 1)
            job.seen[name] = max(job.seen.get(name, 0.0), min(1.0, share))
        return words

    def name(self, task: Task) -> str:
        """A task with its stage, and with its number there once it has ended."""
        if (job := self._jobs.get(task)) is None:
            return f"{task.call}: {task.trial.model.name}"
        if job.stage in ("write", "forecast"):
            return f"{job.stage}: {' '.join(pair_of(task.trial))}"
        number = f" {job.number} of {self._how_many(job.stage)}" if job.number else ""
        return f"{job.stage}{number}: {describe(task.trial)}"

    def progress(self, running: Mapping[Task, float], workers: int) -> tuple[list[StageProgress], float]:
        """Each stage and the seconds left, given the time that workers have spent on each running task."""
        ahead = {
            stage: [_Job(stage, self._workloads[pair].passes(stage)).cost for pair in tasks.elements()]
            for stage, tasks in self._ahead.items()
        }
        pace = self._pace(running, sum(map(sum, ahead.values())))
        left = {stage: [pace * cost for cost in costs] for stage, costs in ahead.items()}
        whole, behind = {stage: sum(costs) for stage, costs in ahead.items()}, dict.fromkeys(ahead, 0.0)
        for task, job in self._jobs.items():
            done = job.behind()[0]
            if not job.number:
                done = min(done or running.get(task, 0.0) / pace, (1 - _LEAST_LEFT) * job.cost)
                left[job.stage].append(pace * (job.cost - done))
            whole[job.stage] += job.cost
            behind[job.stage] += done
        lines = []
        for stage in (stage for stage in left if stage in self.stages or self._total(stage)):
            total, stored = self._total(stage), self._stored[stage]
            if left[stage]:
                share = (stored + (total - stored) * behind[stage] / whole[stage]) / total
                state = about(wall_seconds({stage: left[stage]}, workers, self.crew))
            else:
                share, state = 1.0, "done" if total > stored else "stored" if total else "not needed"
            lines.append(
                StageProgress(stage, share, self._amount(stage, counted=True) if total else "", state)
            )
        return lines, wall_seconds(left, workers, self.crew)

    def _pace(self, running: Mapping[Task, float], ahead: float) -> float:
        """The seconds that the work has taken, for each second that it was expected to."""
        spent = expected = _TRUST * (ahead + sum(job.cost for job in self._jobs.values()))
        for task, job in self._jobs.items():
            seconds, computed = job.seconds or running.get(task, 0.0), job.behind()[1]
            if seconds and (computed or seconds > job.cost):
                spent, expected = spent + seconds, expected + (computed or job.cost)
        return spent / expected if expected else 1.0

    def _came(self, stage: Stage, trial: Trial) -> None:
        if trial.method.quantizes and self._ahead[stage][pair_of(trial)]:
            self._ahead[stage][pair_of(trial)] -= 1

    def _total(self, stage: Stage) -> int:
        added = sum(job.stage == stage for job in self._jobs.values())
        return self._stored[stage] + added + self._ahead[stage].total()

    def _how_many(self, stage: Stage) -> str:
        return f"{'about ' * bool(self._ahead[stage].total())}{self._total(stage)}"

    def _amount(self, stage: Stage, counted: bool = False) -> str:
        """All candidates are forecast at once, so that stage counts none off."""
        if stage in ("write", "forecast"):
            return "the mixed text" if stage == "write" else count(self.candidates, "candidate")
        noun = ("model" if stage == "baseline" else "candidate") + "s" * (self._total(stage) != 1)
        done = f"{self._stored[stage] + self._ended[stage]} of " if counted else ""
        return f"{done}{self._how_many(stage)} {noun}"
