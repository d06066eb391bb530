"""Which trial to ship."""

import json
import math
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace

import yaml

from orchestrator.choice.paired import Difference, difference, log_kl_ratio
from orchestrator.query.labels import number, trial_name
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
MOST_GIVEN_UP = 1.25
"""A smaller file is not preferred if its KL is more than this many times the best. Few windows tell nothing apart."""

_QUALITY_LIMITS = {KL: "max_kl", WER: "max_wer", ACCURACY: "min_accuracy"}


@dataclass(frozen=True)
class Limits:
    """What the trial to ship must meet."""

    max_size_mb: float | None = None
    max_bits: float | None = None
    max_kl: float | None = None
    max_wer: float | None = None
    min_accuracy: float | None = None

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def options(self) -> list[str]:
        """Writes the limits as options of `quantsweep best`."""
        return [f"--{name.replace('_', '-')} {value:g}" for name, value in self.given().items()]


@dataclass
class Pick:
    """The trial to ship, and the trials that cannot be told from it."""

    ranking: Ranking
    limits: Limits
    row: Row
    reason: str
    tied: list[Row]
    undecided: list[Row]
    """The paired interval of these holds zero but is too wide for a tie. More text could settle it."""
    paired: bool
    """Whether there were scores to pair at all."""
    within_noise: list[Row] = field(default_factory=list)
    """The KL of these differs from the pick's by less than `kl_noise`, so another device may order them differently."""
    instead_of: Row | None = None
    """The trial with the lowest KL, where the pick is a smaller one that cannot be told from it."""
    runtime: str | None = None
    warnings: list[str] = field(default_factory=list)
    """Sentences on the rows that are too old for the question."""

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


def pick(ranking: Ranking, limits: Limits, runtime: str | None = None) -> Pick:
    """Picks the best quality within the size limits or, given a quality limit, the smallest trial within all limits."""
    metric, given = ranking.metric, limits.given()
    own = _QUALITY_LIMITS[metric]
    for name, value in given.items():
        option = f"--{name.replace('_', '-')}"
        if not math.isfinite(value) or value < 0:
            raise InputError(f"{option} is {value}; give a number that is 0 or more")
        if name in _QUALITY_LIMITS.values() and name != own:
            raise InputError(
                f"{ranking.model} on {ranking.dataset} is ranked by {metric.label}, so {option} does not apply; "
                f"use --{own.replace('_', '-')}"
            )
    left_out = runtime and too_old(ranking)
    ranking = loaded_by(ranking, runtime) if runtime else ranking
    warnings = list(filter(None, [left_out, older_sizes(ranking.rows)]))
    allowed = [row for row in ranking.rows if _meets(ranking, limits, row)]
    if not allowed:
        after = " ".join(filter(None, [*warnings, logits_warning(ranking.tables[0])]))
        raise InputError(". ".join(filter(None, [_nothing_fits(ranking, limits, runtime), after])))
    first = min(allowed, key=ranking.size) if own in given else allowed[0]
    row = first if own in given or metric is not KL else _smallest_like(ranking, first, allowed)
    reason = _reason(ranking, limits, runtime, smaller=row is not first)
    result = Pick(ranking, limits, row, reason, [], [], False, runtime=runtime, warnings=warnings)
    result.paired, result.instead_of = _gap(ranking, row, row) is not None, None if row is first else first
    margin = math.log1p(TIE) if metric is KL else TIE * row[metric.column]
    for other in sorted(allowed, key=ranking.size) if own in given else allowed:
        if other is not row and metric is KL and within_noise(other, row):
            result.within_noise.append(other)
        if other is not row and (gap := _gap(ranking, other, row)):
            low, high = gap.interval
            if -margin <= low and high <= margin:
                result.tied.append(other)
            elif low <= 0 <= high:
                result.undecided.append(other)
    return result


def _gap(ranking: Ranking, row: Row, other: Row) -> Difference | None:
    return log_kl_ratio(row, other) if ranking.metric is KL else difference(ranking.metric.column, row, other)


def _smallest_like(ranking: Ranking, best: Row, allowed: list[Row]) -> Row:
    """The smallest trial that the paired test cannot tell from the best. A size in memory never beats a file's."""

    def alike(row: Row) -> bool:
        if has_file_size(row) != has_file_size(best) or row[KL.column] > MOST_GIVEN_UP * best[KL.column]:
            return False
        gap = log_kl_ratio(row, best)
        return gap is not None and gap.interval[0] <= 0 <= gap.interval[1]

    return min([best, *filter(alike, allowed)], key=ranking.size)


def pick_each(
    rankings: list[Ranking], limits: Limits, runtime: str | None = None
) -> tuple[list[Pick], list[str]]:
    """Returns a pick for each ranking that has one, and why the others have none. It raises if there is no pick.

    The reasons end with the settings that do have an answer, for each dataset that got none here.
    """
    picks, refusals = [], []
    for ranking in rankings:
        try:
            picks.append(pick(ranking, limits, runtime))
        except InputError as error:
            refusals.append(str(error))
    answered = {each.ranking.dataset for each in picks}
    for other in rankings[0].elsewhere if rankings else ():
        if other.dataset not in answered and not (picks and other.imported):
            with suppress(InputError):
                refusals.append(_pointer(pick(other, limits, runtime)))
                answered.add(other.dataset)
    if not picks:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return picks, refusals


def _pointer(found: Pick) -> str:
    ranking = found.ranking
    options = shlex.join(["--dataset", ranking.dataset, "--setting", ranking.tables[0].setting])
    return printable(f"Another setting has an answer for {ranking.model} on {ranking.dataset}: add {options}")


def near_miss(chosen: Pick) -> Row | None:
    """Finds a better trial within 5% of the size limits, such as one of 4.02 stored bits under `--max-bits 4`."""
    ranking, limits = chosen.ranking, chosen.limits
    if _QUALITY_LIMITS[ranking.metric] in limits.given():
        return None
    wider = Limits(**{name: value * 1.05 for name, value in limits.given().items()})
    best = next(row for row in ranking.rows if _meets(ranking, wider, row))
    return None if _meets(ranking, limits, best) else best


def recommend(ranking: Ranking) -> Pick | None:
    """Picks for the reports the smallest trial that stays close to the original, or else the closest one."""
    if not ranking.rows:
        return None
    limits = Limits()
    if ranking.metric is KL:
        limits = Limits(max_kl=0.05)
    elif ranking.base and ranking.metric is WER:
        limits = Limits(max_wer=round(ranking.base["wer"] + 0.01, 4))
    elif ranking.base:
        limits = Limits(min_accuracy=round(ranking.base["accuracy"] * 0.99, 4))
    return pick(ranking, limits if _meets(ranking, limits, ranking.rows[0]) else Limits())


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


def _meets(ranking: Ranking, limits: Limits, row: Row) -> bool:
    quality = getattr(limits, _QUALITY_LIMITS[ranking.metric])
    return (
        (limits.max_size_mb is None or ranking.size(row) <= limits.max_size_mb)
        and (limits.max_bits is None or stored_bits(row) <= limits.max_bits)
        and (quality is None or ranking.metric.loss(row) <= ranking.metric.sign * quality)
    )


def _reason(ranking: Ranking, limits: Limits, runtime: str | None, smaller: bool) -> str:
    metric = ranking.metric
    sizes = [
        limits.max_size_mb is not None and f"{limits.max_size_mb:g} MB of {ranking.size_label}",
        limits.max_bits is not None and f"{limits.max_bits:g} {'' if ranking.imported else 'stored '}bits",
    ]
    within = f" within {' and '.join(size for size in sizes if size)}" if any(sizes) else ""
    within += f" that {runtime} loads" if runtime else ""
    if (quality := getattr(limits, _QUALITY_LIMITS[metric])) is None:
        best = f"the {metric.superlative}{within or ' of any quantized trial'}"
        return f"the smallest that cannot be told from {best}" if smaller else best
    return f"the smallest with {metric.label} at {'most' if metric.sign > 0 else 'least'} {quality:g}{within}"


def _nothing_fits(ranking: Ranking, limits: Limits, runtime: str | None) -> str:
    if not ranking.rows:
        return f"{ranking.model} has no working quantized trial on {ranking.dataset} to choose from"
    best, metric = ranking.rows[0], ranking.metric
    facts = []
    if limits.max_bits is not None:
        fewest = min(ranking.rows, key=stored_bits)
        counted = "" if ranking.imported else ", scales included"
        facts.append(
            f"the fewest bits per weight are {stored_bits(fewest):.6g}{counted} ({trial_name(fewest)})"
        )
    if limits.max_size_mb is not None:
        smallest = min(ranking.rows, key=ranking.size)
        facts.append(f"the smallest is {ranking.size(smallest):.6g} MB ({trial_name(smallest)})")
    if getattr(limits, _QUALITY_LIMITS[metric]) is not None:
        facts.append(f"the {metric.superlative} is {number(best[metric.column])} ({trial_name(best)})")
    subject = f"no working trial of {ranking.model} on {ranking.dataset}"
    subject += f" that {runtime} loads" if runtime else ""
    return f"{subject} meets {' '.join(limits.options)}: {'; '.join(facts)}"
