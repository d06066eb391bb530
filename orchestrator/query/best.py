"""Which trial to ship."""

import json
import math
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from orchestrator.choice.goal import Goal, Scored
from orchestrator.choice.paired import Difference, difference, log_kl_ratio
from orchestrator.choice.pick import Pick, choose
from orchestrator.query.goals import SearchPick
from orchestrator.query.labels import bits_text, number, rounded_up, size_text, trial_name
from orchestrator.query.rankings import ACCURACY, KL, WER, Ranking, join_imported, rankings_of, stored_bits
from orchestrator.query.reliability import within_noise
from orchestrator.query.runtimes import loaded_by, too_old
from orchestrator.query.sizes import has_file_size, older_sizes
from orchestrator.query.tables import ROUNDED_SUFFIX, Table, load_tables, read_index
from orchestrator.store.files import safe_name
from orchestrator.store.location import Location
from orchestrator.store.reader import Row, require_results
from orchestrator.text import count, printable
from quant.errors import InputError, suggest

TIE = 0.05
"""A trial is tied with the pick when their whole paired interval is within this share of the pick's score."""


@dataclass(eq=False)
class _ScoredRow(Scored):
    row: Row


@dataclass
class Answer:
    """The trial to ship, and the trials that cannot be told from it."""

    ranking: Ranking
    goal: Goal
    row: Row
    reason: str
    instead_of: Row | None = None
    """The trial with the lowest KL, where the pick is a smaller one that cannot be told from it."""
    search: SearchPick | None = None
    """The search that made the pick, if it was not made on the test text."""
    tied: list[Row] = field(default_factory=list)
    undecided: list[Row] = field(default_factory=list)
    """The paired interval of these holds zero but is too wide for a tie. More text could settle it."""
    within_noise: list[Row] = field(default_factory=list)
    """The KL of these differs from the pick's by less than `kl_noise`, so another device may order them differently."""
    warnings: list[str] = field(default_factory=list)
    """Sentences on the rows that are too old for the question, and on a night that stopped with an error."""

    @property
    def runtime(self) -> str | None:
        return self.goal.runtime or None

    @property
    def paired(self) -> bool:
        """Whether there were scores to pair at all."""
        return _gap(self.ranking, self.row, self.row) is not None

    @property
    def flags(self) -> list[str]:
        """What a sweep's last night found wrong with the trial."""
        return self.ranking.flags(self.row)


def find_rankings(
    results: Location, model: str | None, dataset: str | None, setting: str | None
) -> list[Ranking]:
    """Returns a model's rankings under one setting.

    The default is the newest setting that has the dataset, or the imported files if none has it.
    """
    require_results(results)
    index = read_index(results)
    models = sorted(filter(None, index["model"].unique().to_pylist()))
    if model is None and len(models) != 1:
        raise InputError(f"name a model with --model: {', '.join(models)}")
    model = models[0] if model is None else model
    if model not in models:
        raise InputError(f"there are no rows of model {model!r} in {results}; {suggest(model, models)}")
    tables = load_tables(results, [model], index)
    asked = tables if setting is None else _named(tables, setting)
    if not asked:
        names = ", ".join(table.setting for table in tables)
        raise InputError(f"{model} has no setting {setting!r}; choose from {names}")
    everything = [ranking for table in tables for ranking in rankings_of(table)]
    if not everything:
        raise InputError(f"no trial of {model} has been measured; `quantsweep status` says why")
    if not (scored := [ranking for ranking in everything if dataset in (None, ranking.dataset)]):
        datasets = sorted({ranking.dataset for ranking in everything})
        raise InputError(f"{model} was not scored on {dataset!r}; {suggest(str(dataset), datasets)}")
    if setting is None:
        asked = [ranking.tables[0] for ranking in scored if not ranking.imported][:1] or tables
    inside = set(map(id, asked))
    chosen = [ranking for ranking in scored if id(ranking.tables[0]) in inside]
    others = [ranking for ranking in scored if id(ranking.tables[0]) not in inside]
    if not chosen:
        names = ", ".join(dict.fromkeys(ranking.tables[0].setting for ranking in others))
        on = "" if dataset is None else f" on {dataset!r}"
        raise InputError(f"{model} was scored{on} only under other settings than {setting!r}: {names}")
    return [replace(ranking, elsewhere=others) for ranking in join_imported(chosen)]


def _named(tables: list[Table], setting: str) -> list[Table]:
    """Finds tables by name. One with rounded logits also answers to its setting's plain name, if no other has it."""

    def called(suffix: str) -> list[Table]:
        names = [(table, table.setting.removesuffix(suffix)) for table in tables]
        return [table for table, name in names if setting in (name, safe_name(name))]

    imported = [table for table in tables if table.imported_from and setting == "imported"]
    return imported or called("") or called(ROUNDED_SUFFIX)


def logits_warning(table: Table) -> str | None:
    """Returns a warning if rows with rounded logits are in the table or were left out of it."""
    if table.rounded_logits:
        return (
            "These scores come from logits that an earlier release rounded to 16 bits, so they may be much "
            "worse than the true ones, and compare only with each other. Run the sweep again to replace them."
        )
    if table.set_apart:
        return (
            f"This leaves out {count(table.set_apart, 'row')} whose logits an earlier release rounded to 16 "
            f"bits. Run the sweep again to replace such rows, or see the setting {table.setting}{ROUNDED_SUFFIX}."
        )
    return None


def pick(ranking: Ranking, goal: Goal) -> Answer:
    """Answers as `best` does: by the mean on the test text, and with the smaller of two files that seem alike."""
    metric = ranking.metric
    for name, value in goal.limits.items():
        option = f"--{name.replace('_', '-')}"
        if not math.isfinite(value) or value < 0:
            raise InputError(f"{option} is {value}; give a number that is 0 or more")
        if name in (KL.limit, WER.limit, ACCURACY.limit) and name != metric.limit:
            raise InputError(
                f"{ranking.model} on {ranking.dataset} is ranked by {metric.label}, so {option} does not apply; "
                f"use --{metric.limit.replace('_', '-')}"
            )
    left_out = goal.runtime and too_old(ranking, goal.runtime)
    ranking = loaded_by(ranking, goal.runtime) if goal.runtime else ranking
    warnings = list(filter(None, [left_out, older_sizes(ranking.rows)]))
    found = _choose(ranking, replace(goal, prefer_smaller=metric is KL))
    if not found.within:
        after = " ".join(filter(None, [*warnings, logits_warning(ranking.tables[0])]))
        raise InputError(". ".join(filter(None, [_nothing_fits(ranking, goal), after])))
    lowest = found.instead_of.row if found.instead_of else None
    reason = _reason(ranking, goal, smaller=lowest is not None)
    return _with_doubts(Answer(ranking, goal, found.within[0].row, reason, lowest, warnings=warnings), found)


def _choose(ranking: Ranking, goal: Goal) -> Pick[_ScoredRow]:
    scored = (
        _ScoredRow(
            row,
            size_mb=ranking.size(row),
            has_file_size=has_file_size(row),
            bits=stored_bits(row),
            runs_on=row["runs_on"] or (),
            window_kl=row["window_kl"] or (),
            score=ranking.metric.loss(row),
        )
        for row in ranking.rows
    )
    return choose(scored, goal)


def _with_doubts(answer: Answer, found: Pick[_ScoredRow]) -> Answer:
    """Adds the trials within the goal that are too close to call, and a night that did not check the pick."""
    ranking, row, metric = answer.ranking, answer.row, answer.ranking.metric
    margin = math.log1p(TIE) if metric is KL else TIE * row[metric.column]
    for other in (each.row for each in found.within if each.row is not row):
        if metric is KL and within_noise(other, row):
            answer.within_noise.append(other)
        if gap := _gap(ranking, other, row):
            low, high = gap.interval
            if -margin <= low and high <= margin:
                answer.tied.append(other)
            elif low <= 0 <= high:
                answer.undecided.append(other)
    if stopped := ranking.tables[0].stopped.get(row["sweep"]):
        answer.warnings.append(stopped)
    return answer


def _gap(ranking: Ranking, row: Row, other: Row) -> Difference | None:
    return log_kl_ratio(row, other) if ranking.metric is KL else difference(ranking.metric.column, row, other)


def pick_each(rankings: list[Ranking], goal: Goal) -> tuple[list[Answer], list[str]]:
    """Returns a pick for each ranking that has one, and why the others have none. It raises if there is no pick.

    The reasons end with the settings that do have an answer, for each dataset that got none here.
    """
    picks, refusals = [], []
    for ranking in rankings:
        try:
            picks.append(pick(ranking, goal))
        except InputError as error:
            refusals.append(str(error))
    answered = {each.ranking.dataset for each in picks}
    for other in rankings[0].elsewhere if rankings else ():
        if other.dataset not in answered and not (picks and other.imported):
            with suppress(InputError):
                refusals.append(_pointer(pick(other, goal)))
                answered.add(other.dataset)
    if not picks:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return picks, refusals


def _pointer(found: Answer) -> str:
    ranking = found.ranking
    options = shlex.join(["--dataset", ranking.dataset, "--setting", ranking.tables[0].setting])
    return printable(f"Another setting has an answer for {ranking.model} on {ranking.dataset}: add {options}")


def near_miss(chosen: Answer) -> Row | None:
    """Finds a better trial within 5% of the size limits, such as one of 4.02 stored bits under `--max-bits 4`."""
    goal = chosen.goal
    if goal.max_loss is not None:
        return None
    wider: dict[str, Any] = {name: value * 1.05 for name, value in goal.limits.items()}
    best = _choose(chosen.ranking, replace(goal, **wider)).within[0]
    return None if goal.meets(best) else best.row


def recommend(ranking: Ranking, runtime: str = "") -> Answer | None:
    """Picks for the reports what the newest search did, if it met its goal.

    Otherwise it picks the smallest trial that stays close to the original, or else the closest one.
    """
    if not ranking.rows:
        return None
    loaded = loaded_by(ranking, runtime) if runtime else ranking
    for search in loaded.searches:
        if search.met and (not runtime or search.goal.runtime in ("", runtime)):
            return _searchs_answer(loaded, search, runtime or search.goal.runtime)
    close = Goal(runtime)
    if ranking.metric is KL:
        close = Goal(runtime, max_kl=0.05)
    elif ranking.base and ranking.metric is WER:
        close = Goal(runtime, max_wer=round(ranking.base["wer"] + 0.01, 4))
    elif ranking.base:
        close = Goal(runtime, min_accuracy=round(ranking.base["accuracy"] * 0.99, 4))
    return pick(ranking, close if _choose(loaded, close).within else Goal(runtime))


def _searchs_answer(ranking: Ranking, search: SearchPick, runtime: str) -> Answer:
    """A search's pick, with whatever the test text says against it."""
    goal = replace(search.goal, runtime=runtime, confidence=None)
    reason = f"the search {search.sweep} picked it as {search.aim}"
    answer, found = Answer(ranking, goal, search.row, reason, search=search), _choose(ranking, goal)
    if goal.max_kl is not None and search.row[KL.column] > goal.max_kl:
        answer.warnings.append(f"Its KL on the test text is over the limit of {goal.max_kl:.12g}.")
    if found.within and not goal.fastest and (first := found.within[0].row) is not search.row:
        answer.warnings.append(f"By the mean on the test text, that goal would pick {trial_name(first)}.")
    return _with_doubts(answer, found)


def spec_entry(row: Row) -> str | None:
    """Returns YAML that runs this trial again, or None for an imported row, whose settings are unknown."""
    if row["imported_from"] or not row["settings"]:
        return None
    from quant.config.trial import Trial

    try:
        trial = Trial.model_validate_json(row["settings"])
    except ValueError:  # made by a plug-in that is not installed here
        return f"methods:\n  - {_flow(json.loads(row['settings'])['method'])}"
    lines = ["methods:", f"  - {_flow(trial.method.changed())}"]
    if trial.calibration:
        lines.append(f"calibration: {_flow(trial.calibration.model_dump(exclude_none=True))}")
    if layers := trial.layers.changed():
        lines.append(f"layers: {_flow(layers)}")
    if trial.seed:
        lines.append(f"seed: {trial.seed}")
    return "\n".join(lines)


def _flow(value: object) -> str:
    return yaml.safe_dump(
        value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6
    ).strip()


def _reason(ranking: Ranking, goal: Goal, smaller: bool) -> str:
    metric = ranking.metric
    sizes = [
        goal.max_size_mb is not None and f"{goal.max_size_mb:.12g} MB of {ranking.size_label}",
        goal.max_bits is not None and f"{goal.max_bits:.12g} {'' if ranking.imported else 'stored '}bits",
    ]
    within = f" within {' and '.join(size for size in sizes if size)}" if any(sizes) else ""
    within += f" that {goal.runtime} loads" if goal.runtime else ""
    if (quality := getattr(goal, metric.limit)) is None:
        best = f"the {metric.superlative}{within or ' of any quantized trial'}"
        return f"the smallest that cannot be told from {best}" if smaller else best
    return (
        f"the smallest with {metric.label} at {'most' if metric.sign > 0 else 'least'} {quality:.12g}{within}"
    )


def _nothing_fits(ranking: Ranking, goal: Goal) -> str:
    if not ranking.rows:
        return f"{ranking.model} has no working quantized trial on {ranking.dataset} to choose from"
    best, metric = ranking.rows[0], ranking.metric
    facts = []
    if goal.max_bits is not None:
        fewest = min(ranking.rows, key=stored_bits)
        counted = "" if ranking.imported else ", scales included"
        facts.append(f"the fewest bits per weight are {bits_text(fewest)}{counted} ({trial_name(fewest)})")
    if goal.max_size_mb is not None:
        smallest = min(ranking.rows, key=ranking.size)
        facts.append(f"the smallest is {size_text(ranking.size(smallest))} MB ({trial_name(smallest)})")
    if getattr(goal, metric.limit) is not None:
        reachable = metric.sign * rounded_up(metric.loss(best))
        facts.append(f"the {metric.superlative} is {number(reachable)} ({trial_name(best)})")
    subject = f"no working trial of {ranking.model} on {ranking.dataset}"
    subject += f" that {goal.runtime} loads" if goal.runtime else ""
    return f"{subject} meets {' '.join(goal.options)}: {'; '.join(facts)}"
