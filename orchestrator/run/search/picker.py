"""Runs a search with a goal as tasks: one contest for each model and dataset, whose pick goes into the manifest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from orchestrator.run.search.base import ROUND_COST, BaseSearch
from orchestrator.run.search.contest import Candidate, Contest
from orchestrator.store.manifest import Finalist, Pick
from orchestrator.tasks import Hardware, Outcome, Task, WorkerInfo
from orchestrator.text import count, describe
from quant.config.measurement import Forecast, Validation
from quant.config.trial import Trial
from quant.models.inputs import work_key


@dataclass(eq=False)
class _Entry:
    """The candidates of one model and dataset. The keys are the names that messages and evidence use."""

    trials: dict[str, Trial]
    contest: Contest
    hardware: Hardware
    steps: Iterator[list[Task]] = field(init=False)
    outstanding: int = 0
    holders: dict[str, WorkerInfo] = field(default_factory=dict)
    """The worker that holds a candidate's weights, or those that it is tuned from."""
    measured: set[str] = field(default_factory=set)
    """These candidates are scored in full, and so are never pruned."""


def _entrants(trials: dict[str, Trial]) -> list[Candidate]:
    """Of the trials that differ only in `tune`, the one with the fewest steps stands for all."""
    versions: dict[str, list[Candidate]] = defaultdict(list)
    for name, trial in sorted(trials.items(), key=lambda item: item[1].method.tune):
        versions[trial.untuned.trial_id].append(Candidate(name))
    return [Candidate(first.name, others) for first, *others in versions.values()]


class Picker(BaseSearch):
    """Forecasts every candidate, scores the promising ones on validation text, and tunes the finalists."""

    def begin(self, trials: list[Trial]) -> list[Trial]:
        groups: dict[tuple[str, str], dict[str, Trial]] = defaultdict(dict)
        for trial in trials:
            if trial.method.quantizes and trial.model.kind == "text":
                groups[trial.model.name, trial.dataset.name][describe(trial)] = trial
        self._submitted: set[str] = set()
        self._open: set[_Entry] = set()
        # Stored candidates take part too, so that the outcome does not depend on what was run before.
        for named in groups.values():
            hardware = self._coordinator.cluster.fallback_hardware()
            entry = _Entry(named, Contest(self._rules, _entrants(named)), hardware)
            entry.steps = self._steps(entry)
            self._open.add(entry)
            self._advance(entry)
        taken = {trial.trial_id for named in groups.values() for trial in named.values()}
        return [trial for trial in self._coordinator.recorder.open_trials if trial.trial_id not in taken]

    def _advance(self, entry: _Entry) -> None:
        """Goes on to the contest's next step that the journal does not answer."""
        tasks = next((tasks for tasks in entry.steps if tasks), [])
        entry.outstanding = len(tasks)
        if not tasks:
            self._open.remove(entry)
        self._coordinator.submit(tasks)
        costs = [self._coordinator.estimator.cost(next(iter(each.trials.values()))) for each in self._open]
        self._coordinator.expect(
            sum(len(each.contest.entrants) for each in self._open), self._rules.finalists * sum(costs)
        )

    def _steps(self, entry: _Entry) -> Iterator[list[Task]]:
        contest = entry.contest
        kept = {name for name, trial in entry.trials.items() if self._is_kept(trial)}
        for entrant in contest.entrants:
            entrant.kept = entrant.name in kept
        yield from self._forecast(entry)
        for number, wave in enumerate(contest.waves()):
            if number == 0:  # the kept trials that do not race give idle workers something to do
                self._measure(entry, kept - {v.name for each in wave for v in (each, *each.tuned)})
            yield from self._validate(entry, wave, first=number == 0)
        self._measure(entry, kept | {finalist.name for finalist in contest.finalists})
        drops = [drop for drop in contest.drops() if drop.candidate not in entry.measured]
        self._record_drops(entry.trials, drops, entry.hardware)
        self._run.picks.append(_pick(entry))

    def _forecast(self, entry: _Entry) -> Iterator[list[Task]]:
        asked = {each: self._question(entry.trials[each.name], "forecast") for each in entry.contest.entrants}
        missing = [each for each, question in asked.items() if question not in self._journal.answers]

        def done(task: Task, outcome: Outcome) -> None:
            if outcome.worker and not outcome.fault:
                for candidate, answer in zip(missing, outcome.value, strict=True):
                    self._journal.add(asked[candidate], answer, outcome.worker.hardware)
            else:
                self._coordinator.monitor.note(f"forecasting failed, so all candidates race: {outcome.error}")
            self._advance(entry)

        if trials := tuple(entry.trials[each.name] for each in missing):
            yield [Task("forecast", trials[0], done, trials, 2 * self._coordinator.estimator.cost(trials[0]))]
        for candidate, question in asked.items():
            answer, entry.hardware = self._journal.answers.get(question, (None, entry.hardware))
            if answer is not None and math.isfinite(Forecast(*answer).kl):
                candidate.size_mb, candidate.runs_on, candidate.forecast = Forecast(*answer)

    def _validate(self, entry: _Entry, wave: list[Candidate], first: bool) -> Iterator[list[Task]]:
        windows, tasks = self._rules.max_windows, []
        asked = {each: self._question(entry.trials[each.name], "validate", windows) for each in wave}
        for candidate, question in asked.items():
            if question not in self._journal.answers:
                trial = entry.trials[candidate.name]
                task = Task(
                    "validate", trial, partial(self._validated, entry, candidate, question), (windows,)
                )
                task.cost = (1 - ROUND_COST) * self._coordinator.estimator.cost(trial)
                task.follows = entry.holders.get(candidate.name)
                # Without its first wave, a search would have nothing to pick from.
                task.wanted = self._starts_the_clock if first else self._in_time
                tasks.append(task)
        if tasks:
            trial, tuning = tasks[0].trial, wave[0] not in entry.contest.entrants
            what = (
                f"tuning {count(len(wave), 'finalist')}"
                if tuning
                else f"racing {len(wave)} of {count(len(entry.contest.entrants), 'candidate')}"
            )
            self._coordinator.monitor.say(f"{trial.model.name} {trial.dataset.name}: {what}")
        yield tasks
        for candidate, question in asked.items():
            answer, entry.hardware = self._journal.answers.get(question, (None, entry.hardware))
            if answer is not None:
                candidate.size_mb, candidate.runs_on, candidate.window_kl = Validation(*answer)

    def _starts_the_clock(self, task: Task, worker: WorkerInfo) -> bool:
        self._in_time(task, worker)
        return True

    def _validated(
        self, entry: _Entry, candidate: Candidate, question: str, task: Task, outcome: Outcome
    ) -> None:
        if outcome.worker and not outcome.fault:
            self._journal.add(question, outcome.value, outcome.worker.hardware)
            entry.holders |= {each.name: outcome.worker for each in (candidate, *candidate.tuned)}
        elif outcome.fault in ("input", "error"):  # a full trial gives it its true status
            self._coordinator.monitor.note(f"a candidate could not be raced: {outcome.error}")
            self._measure(entry, [candidate.name])
        elif outcome.fault != "unwanted" and candidate.name not in entry.measured:
            self._coordinator.record(task, outcome)
        entry.outstanding -= 1
        if not entry.outstanding:
            self._advance(entry)

    def _measure(self, entry: _Entry, names: Iterable[str]) -> None:
        tasks = []
        for name in sorted(names):
            entry.measured.add(name)
            trial = entry.trials[name]
            if self._coordinator.recorder.is_open(trial) and work_key(trial) not in self._submitted:
                self._submitted.add(work_key(trial))
                tasks.append(self._coordinator.measure(trial, entry.holders.get(name)))
        self._coordinator.submit(tasks)


def _pick(entry: _Entry) -> Pick:
    contest, trial = entry.contest, next(iter(entry.trials.values()))
    return Pick(
        model=trial.model.name,
        dataset=trial.dataset.name,
        candidates=len(contest.entrants),
        raced=sum(bool(each.window_kl) for each in contest.entrants),
        met=bool(contest.finalists) and contest.meets(contest.finalists[0]),
        finalists=[
            Finalist(
                trial_id=entry.trials[each.name].trial_id,
                windows=len(each.window_kl),
                kl=each.kl,
                upper_bound=contest.upper_bound(each),
                forecast=next(e.forecast for e in contest.entrants if each in (e, *e.tuned)),
            )
            for each in contest.finalists
        ],
    )
