"""The two kinds of search: which trials compete, and what is asked of them. Neither knows how work is handed out."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import zip_longest

from orchestrator.planning.reuse import OUT_OF_TIME
from orchestrator.planning.workload import Workload
from orchestrator.run.agenda import Agenda, pair_of
from orchestrator.run.coordinator import sibling_key
from orchestrator.run.search.contest import Candidate, Contest, contests
from orchestrator.run.search.loop import Group, Loop, Steps
from orchestrator.run.search.race import Drop, Race
from orchestrator.spec import Search
from orchestrator.spec.selector import Selector
from orchestrator.store.manifest import Finalist, Pick
from orchestrator.text import count, describe
from quant.config.measurement import Forecast, Validation
from quant.config.trial import Trial

_BITS = {"none": 16, "int8": 8, "fp8": 8, "q8_0": 8, "fp4": 4, "q4_0": 4}


def foresee_contests(
    agenda: Agenda, trials: list[Trial], rules: Search, cores: int, workload: Workload | None
) -> None:
    """Puts the searches with a goal on the agenda, with a guess at their work unless it is given."""
    for group in _groups(trials, rules) if rules.has_goal else ():
        candidates = len({trial.untuned.trial_id for trial in group})
        agenda.foresee(pair_of(group[0]), candidates, workload or Workload.of(group, rules, cores))


def begin_searches(loop: Loop, trials: list[Trial]) -> list[Trial]:
    """Starts the searches, and returns the open trials that are in none. `base` and speech models do not compete."""
    recorder, rules, taken = loop.coordinator.recorder, loop.rules, set()
    # Stored candidates take part too, so that the outcome does not depend on what was run before.
    for group in _groups(trials, rules):
        if rules.has_goal or (len(group) > rules.finalists and any(map(recorder.is_open, group))):
            named = {describe(trial): trial for trial in group}
            taken |= {trial.trial_id for trial in named.values()}
            loop.start(named, _contest if rules.has_goal else _race)
    for trial in trials:
        if trial.trial_id not in taken and not recorder.is_open(trial):
            loop.coordinator.monitor.agenda.stored("baseline", trial)
    return [trial for trial in recorder.open_trials if trial.trial_id not in taken]


def _groups(trials: list[Trial], rules: Search) -> list[list[Trial]]:
    """Under a goal, all trials of a model and dataset compete. Otherwise those of one size and scheme do."""
    groups: dict[Hashable, list[Trial]] = defaultdict(list)
    trials = [trial for trial in trials if trial.method.quantizes and trial.model.kind == "text"]
    if rules.has_goal:
        for trial in trials:
            groups[trial.model.name, trial.dataset.name].append(trial)
        return list(groups.values())
    for trial in {t.trial_id: t for t in reversed(trials) if not _is_kept(t, rules)}.values():
        method = trial.method
        width = method.bits, method.target_bits, method.type, method.target_mb, method.path
        served = method.activations, method.kv_cache  # the plain trial would always win
        groups[trial.model.name, trial.dataset.name, width, served].insert(0, trial)
    return list(reversed(groups.values()))


def _is_kept(trial: Trial, rules: Search) -> bool:
    about = trial.model.name, trial.dataset.name, trial.method
    return any(Selector(entry).matches(*about) for entry in rules.keep)


def _contest(group: Group) -> Steps:
    """Forecasts every candidate, scores the promising ones on validation text, and tunes the finalists."""
    kept = group.kept = {name for name, trial in group.trials.items() if _is_kept(trial, group.rules)}
    entrants = {entrant.name: entrant for entrant in _entrants(group, kept)}
    group.alive = list(entrants)
    group.tuned_from = {version.name: name for name, each in entrants.items() for version in each.tuned}
    for name, answer in (yield from group.ask("forecast", [list(entrants)])).items():
        if answer is not None and math.isfinite(Forecast(*answer).kl):
            entrants[name].size_mb, entrants[name].runs_on, entrants[name].forecast = Forecast(*answer)
    if group.rules.sizes_mb:  # only quantizing these tells which size they compete for
        yield from _validate(group, [each for each in entrants.values() if each.size_mb is None], True)
    found = contests(group.rules, list(entrants.values()))
    group.measure(each.unopposed.name for each in found if each.unopposed)
    for number, waves in enumerate(zip_longest(*(each.waves() for each in found))):
        wave = [each for part in waves for each in part or ()]
        if number == 0:  # the kept trials that do not race give idle workers something to do
            group.measure(sorted(kept - {v.name for each in wave for v in (each, *each.tuned)}))
            group.limit(baseline=0)
        if not any(each.name in entrants for each in wave):
            group.limit(race=0, tune=0)
        elif group.rules.max_kl is None:  # another wave races only if this one fails
            group.limit(race=0, tune=sum(len(each.tuned) for each in wave), test=len(wave))
        # Without its first wave, a search would have nothing to pick from.
        yield from _validate(group, wave, number == 0)
    group.measure(sorted(kept | {finalist.name for each in found for finalist in each.finalists}))
    group.limit(baseline=0, race=0, tune=0, test=0)
    for contest in found:
        group.prune(contest.drops())
        group.run.picks.append(_pick(group, contest))


def _validate(group: Group, wave: list[Candidate], needed: bool) -> Steps:
    batches, windows = [[each.name] for each in wave], group.rules.max_windows
    answers = yield from group.ask("validate", batches, windows, needed=needed)
    for each in wave:
        each.asked = True
        if answers[each.name] is not None:
            each.size_mb, each.runs_on, each.window_kl = Validation(*answers[each.name])


def _entrants(group: Group, kept: set[str]) -> Iterator[Candidate]:
    """Of the trials that differ only in `tune`, the one with the fewest steps stands for all."""
    versions: dict[str, list[Candidate]] = defaultdict(list)
    for name, trial in sorted(group.trials.items(), key=lambda item: item[1].method.tune):
        method = trial.method
        work = _BITS[method.activations], _BITS[method.kv_cache]
        cache_mb = group.rules.cache_mb.get(method.kv_cache, 0.0)
        versions[trial.untuned.trial_id].append(Candidate(name, cache_mb=cache_mb, work=work))
    return (replace(first, tuned=others, kept=first.name in kept) for first, *others in versions.values())


def _pick(group: Group, contest: Contest) -> Pick:
    limit, cache_mb = contest.goal.max_size_mb, contest.finalists[0].cache_mb if contest.finalists else 0.0
    return Pick(
        model=group.first.model.name,
        dataset=group.first.dataset.name,
        candidates=len(contest.entrants),
        raced=sum(bool(each.window_kl) for each in contest.entrants),
        met=contest.met,
        max_size_mb=round(limit - cache_mb, 6) if limit and (cache_mb or group.rules.sizes_mb) else None,
        finalists=[_finalist(group, contest, each) for each in contest.finalists],
    )


def _finalist(group: Group, contest: Contest, version: Candidate) -> Finalist:
    entrant = next(each for each in contest.entrants if version in (each, *each.tuned))
    tried = entrant.tuned if version is entrant else [version]
    tuned = min((each.loss for each in tried if each.loss < math.inf), default=None)
    return Finalist(
        trial_id=group.trials[version.name].trial_id,
        windows=len(version.window_kl),
        kl=version.loss if version.window_kl else None,
        upper_bound=contest.goal.upper_bound(version) if version.window_kl else None,
        forecast=entrant.forecast,
        untuned_kl=None if tuned is None else entrant.loss,
        tuned_kl=tuned,
    )


def _race(group: Group) -> Steps:
    """Screens the candidates by their fits, and races the others in rounds until only the finalists are left."""
    race = Race(group.rules, group.alive)
    if group.rules.screen is not None:
        yield from _screen(group, race)
    why = "the race reached search.max_windows"
    for start, stop in race.rounds():
        if race.decided:
            break
        # The best fits go first, in case the budget ends within the round.
        order = sorted(race.alive, key=lambda name: race.errors.get(name, 0.0))
        answers = yield from group.ask("race", [[name] for name in order], start, stop)
        for name in race.alive:
            race.scores[name] = race.scores.get(name, []) + (answers[name] or [])
        scores = [answers[name] for name in race.alive]
        if None in scores:
            why = OUT_OF_TIME
            break
        if race.alive and not any(race.scores.values()):
            group.warn("the validation text is too short to race on, so all trials are scored")
            group.measure(race.alive)
            return
        _prune(group, race.judge())
        if any(len(each) < stop - start for each in scores):
            why = "the validation text ran out"
            break
    _prune(group, race.close(why))
    group.measure(race.alive)


def _screen(group: Group, race: Race) -> Steps:
    siblings: dict[Hashable, list[str]] = defaultdict(list)
    for name, trial in group.trials.items():
        siblings[sibling_key(trial)].append(name)
    batches = [names for key, names in siblings.items() if key and len(names) > group.rules.finalists]
    for name, error in (yield from group.ask("screen", batches)).items():
        if error is not None:
            race.errors[name] = error if math.isfinite(error) else math.inf
    _prune(group, race.screen(batches))


def _prune(group: Group, drops: list[Drop]) -> None:
    group.prune(drops)
    if drops:
        bits = group.first.method.bits or group.first.method.target_bits
        windows = drops[0].evidence.get("windows")
        basis = "by their fits" if windows is None else f"after {count(windows, 'window')}"
        group.say(
            f" at {bits} bits: dropped {count(len(drops), 'candidate')} {basis}, {len(group.alive)} left"
        )
