"""Runs the races of a sweep as tasks. Each race goes on by itself, as its scores come in."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.planning.reuse import OUT_OF_TIME
from orchestrator.run.coordinator import sibling_key
from orchestrator.run.search.base import ROUND_COST, BaseSearch
from orchestrator.run.search.race import Drop, Race
from orchestrator.tasks import Hardware, Outcome, Task, WorkerInfo
from orchestrator.text import count, describe
from quant.config.trial import Trial


@dataclass(eq=False)
class Bracket:
    """The candidates of one model, dataset and bit width."""

    trials: dict[str, Trial]
    """The keys are the names that messages and evidence use."""
    race: Race
    hardware: Hardware
    steps: Iterator[list[Task]] = field(init=False)
    outstanding: int = 0
    holders: dict[str, WorkerInfo] = field(default_factory=dict)
    exempt: list[str] = field(default_factory=list)
    """These candidates could not be raced. Each runs as a full trial, which gives it its true status."""


def group_candidates(trials: list[Trial]) -> list[list[Trial]]:
    """The trials that race each other have one size and scheme. `base` and speech models do not race."""
    groups: dict[Hashable, dict[str, Trial]] = defaultdict(dict)
    for trial in {trial.trial_id: trial for trial in reversed(trials)}.values():
        if trial.method.quantizes and trial.model.kind == "text":
            method = trial.method
            width = method.bits, method.target_bits, method.type, method.target_mb, method.path
            served = method.activations, method.kv_cache  # the plain trial would always win
            groups[trial.model.name, trial.dataset.name, width, served][trial.trial_id] = trial
    return [list(reversed(group.values())) for group in reversed(groups.values())]


class Searcher(BaseSearch):
    """Submits screening and racing tasks, prunes the losers, and submits the finalists."""

    def begin(self, trials: list[Trial]) -> list[Trial]:
        """Starts the races, and returns the open trials that are in none."""
        recorder = self._coordinator.recorder
        racing = set()
        self._open: set[Bracket] = set()
        for group in group_candidates([trial for trial in trials if not self._is_kept(trial)]):
            # Stored candidates race too, so that the outcome does not depend on what was run before.
            if len(group) > self._rules.finalists and any(map(recorder.is_open, group)):
                named = {describe(trial): trial for trial in group}
                bracket = Bracket(
                    named, Race(self._rules, list(named)), self._coordinator.cluster.fallback_hardware()
                )
                bracket.steps = self._steps(bracket)
                racing |= {trial.trial_id for trial in named.values()}
                self._open.add(bracket)
                self._advance(bracket)
        return [trial for trial in recorder.open_trials if trial.trial_id not in racing]

    def _advance(self, bracket: Bracket) -> None:
        """Goes on to the bracket's next step that the journal does not answer."""
        tasks = next((tasks for tasks in bracket.steps if tasks), [])
        bracket.outstanding = len(tasks)
        if not tasks:
            self._open.remove(bracket)
            finalists = {name: bracket.trials[name] for name in (*bracket.race.alive, *bracket.exempt)}
            tasks = [
                self._coordinator.measure(trial, bracket.holders.get(name))
                for name, trial in finalists.items()
                if self._coordinator.recorder.is_open(trial)
            ]
        self._coordinator.submit(tasks)
        leaders = [each.trials[each.race.alive[0]] for each in self._open if each.race.alive]
        cost = self._rules.finalists * sum(map(self._coordinator.estimator.cost, leaders))
        self._coordinator.expect(sum(len(each.race.alive) for each in self._open), cost)

    def _steps(self, bracket: Bracket) -> Iterator[list[Task]]:
        race = bracket.race
        if self._rules.screen is not None:
            yield from self._screen(bracket)
        why = "the race reached search.max_windows"
        for start, stop in race.rounds():
            if race.decided:
                break
            # The best fits go first, in case the budget ends within the round.
            order = sorted(race.alive, key=lambda name: race.errors.get(name, 0.0))
            asked = {name: self._question(bracket.trials[name], start, stop) for name in order}
            yield [
                self._task(bracket, [name], {name: question}, (start, stop))
                for name, question in asked.items()
                if question not in self._journal.answers
            ]
            answers = {name: self._answer(bracket, asked[name]) for name in race.alive}
            for name, scores in answers.items():
                race.scores[name] = race.scores.get(name, []) + (scores or [])
            if None in answers.values():
                why = OUT_OF_TIME
                break
            if race.alive and not any(race.scores.values()):
                self._coordinator.monitor.note(
                    "the validation text is too short to race on, so all trials are scored"
                )
                return
            self._prune(bracket, race.judge())
            if any(len(scores) < stop - start for scores in answers.values()):
                why = "the validation text ran out"
                break
        self._prune(bracket, race.close(why))

    def _screen(self, bracket: Bracket) -> Iterator[list[Task]]:
        siblings: dict[Hashable, list[str]] = defaultdict(list)
        for name, trial in bracket.trials.items():
            siblings[sibling_key(trial)].append(name)
        groups = {key: names for key, names in siblings.items() if key and len(names) > self._rules.finalists}
        asked = {name: self._question(bracket.trials[name]) for names in groups.values() for name in names}
        missing = (
            [name for name in names if asked[name] not in self._journal.answers] for names in groups.values()
        )
        yield [self._task(bracket, names, asked) for names in missing if names]
        for name, question in asked.items():
            if (error := self._answer(bracket, question)) is not None:
                bracket.race.errors[name] = error if math.isfinite(error) else math.inf
        self._prune(bracket, bracket.race.screen(groups))

    def _task(
        self,
        bracket: Bracket,
        names: list[str],
        asked: dict[str, str],
        windows: tuple[int, int] | None = None,
    ) -> Task:
        """Races one candidate on these windows or, without any, screens several."""

        def done(task: Task, outcome: Outcome) -> None:
            if outcome.worker and not outcome.fault:
                for name, answer in zip(names, [outcome.value] if windows else outcome.value, strict=True):
                    self._journal.add(asked[name], answer, outcome.worker.hardware)
                    if windows:
                        bracket.holders[name] = outcome.worker
            elif windows and outcome.fault != "unwanted":
                bracket.race.alive.remove(names[0])
                if outcome.fault in ("input", "error"):
                    bracket.exempt.append(names[0])
                else:
                    self._coordinator.record(task, outcome)
            elif outcome.fault != "unwanted":
                self._coordinator.monitor.note(f"screening failed, so all candidates race: {outcome.error}")
            bracket.outstanding -= 1
            if not bracket.outstanding:
                self._advance(bracket)

        trials = tuple(bracket.trials[name] for name in names)
        cost = ROUND_COST * self._coordinator.estimator.cost(trials[0])
        if windows is None:
            return Task("screen", trials[0], done, trials, cost, wanted=self._in_time)
        holder = bracket.holders.get(names[0])
        fit_key = None if holder else sibling_key(trials[0])
        return Task("race", trials[0], done, windows, cost, fit_key, holder, wanted=self._in_time)

    def _answer(self, bracket: Bracket, question: str) -> Any:
        answer, bracket.hardware = self._journal.answers.get(question, (None, bracket.hardware))
        return answer

    def _prune(self, bracket: Bracket, drops: list[Drop]) -> None:
        self._record_drops(bracket.trials, drops, bracket.hardware)
        if drops:
            first = next(iter(bracket.trials.values()))
            width = f"{first.method.bits or first.method.target_bits} bits"
            windows = drops[0].evidence.get("windows")
            basis = "by their fits" if windows is None else f"after {count(windows, 'window')}"
            self._coordinator.monitor.say(
                f"{first.model.name} {first.dataset.name} at {width}: "
                f"dropped {count(len(drops), 'candidate')} {basis}, {len(bracket.race.alive)} left"
            )
