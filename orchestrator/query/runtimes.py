"""Which runtimes load a row's export, and the command that writes it for them."""

import json
import shlex
from collections import defaultdict
from dataclasses import replace

from orchestrator.query.findings import fate
from orchestrator.query.labels import trial_name
from orchestrator.query.rankings import Ranking
from orchestrator.store.files import safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.reader import Row
from orchestrator.text import count, printable, shorten
from quant.errors import InputError, suggest
from quant.targets.base import noted_causes, read_runs_on
from quant.targets.registry import CONTAINERS, RUNTIMES

EXPORT_FORMATS = {name: runtime.container for name, runtime in RUNTIMES.items()}
_MOST_LISTED = 3
_ON_RESULTS = {"accept", "compare", "nightly", "run", "status"}


def runtime_name(text: str) -> str:
    """Returns the runtime that a user's text names, in any letter case."""
    if (name := text.strip().lower()) not in EXPORT_FORMATS:
        raise InputError(f"--for {text[:80]!r} is not a runtime; {suggest(text, EXPORT_FORMATS)}")
    return name


def runtimes_of(row: Row) -> dict[str, str]:
    """Maps each runtime that loads the row's export to its conditions, which may be empty."""
    return {name: str(conditions) for name, conditions in read_runs_on(row["runs_on"]).items()}


def loaded_by(ranking: Ranking, runtime: str) -> Ranking:
    """Keeps the trials that a runtime loads. If there are none, it says why."""
    rows = [row for row in ranking.rows if runtime in runtimes_of(row)]
    if rows or not ranking.rows:
        return replace(ranking, rows=rows)
    subject = f"{ranking.model} on {ranking.dataset}"
    if ranking.imported:
        raise InputError(f"the rows of {subject} were imported, and do not say which runtimes load them")
    if all(row["runs_on"] is None for row in ranking.rows):
        raise InputError(f"cannot tell what {runtime} loads of {subject}. {too_old(ranking)}")
    others = sorted({name for row in ranking.rows for name in runtimes_of(row)})
    method, settings = CONTAINERS[EXPORT_FORMATS[runtime]].example
    obstacles = _obstacles(ranking, runtime, method)
    sentences = [
        f"{runtime} loads no working trial of {subject}.",
        *obstacles,
        others and f"There are trials for {' and '.join(others)}.",
        too_old(ranking, runtime),
        not obstacles and f"For {runtime}, sweep an entry such as {{method: {method}, {settings}}}.",
    ]
    raise InputError(" ".join(sentence for sentence in sentences if isinstance(sentence, str)))


def _obstacles(ranking: Ranking, runtime: str, method: str) -> list[str]:
    """Says what kept trials from the runtime: whatever a row notes of that, and the fate of its usual method."""
    table, trials = ranking.tables[0], defaultdict(list)
    rows = [row for row in (*table.rows, *table.unmeasured) if row["dataset"] == ranking.dataset]
    ranked = {row["trial_key"] for row in ranking.rows}
    for row in sorted(rows, key=lambda row: (row["method"] != method, trial_name(row))):
        noted = noted_causes(row["notes"], runtime, EXPORT_FORMATS[runtime])
        cause = noted[0] if noted and row["trial_key"] in ranked else None
        if not cause and row["method"] == method:
            if row["status"] != "ok":
                cause = f"Its row is {fate(row)}."
            elif row["trial_key"] not in ranked:
                cause = f"It was {table.outdated.get(row['trial_key'], 'not ranked')}."
            elif row["runs_on"] is not None:
                cause = "It was swept, and its row does not say why it is not loaded."
        if cause:
            trials[cause].append(trial_name(row))
    causes = [f"{'; '.join(shorten(names, _MOST_LISTED))}: {cause}" for cause, names in trials.items()]
    return list(map(printable, shorten(causes, _MOST_LISTED, "The reports give {} more causes.")))


def too_old(ranking: Ranking, runtime: str | None = None) -> str | None:
    """Says how many trials a choice by runtime leaves out because their rows do not, or may not, tell of it."""
    found = []
    if older := sum(row["runs_on"] is None for row in ranking.rows):
        found.append(f"Left out as too old to record the runtimes that load them: {count(older, 'row')}.")
    if (
        runtime and (own := RUNTIMES[runtime]).limits
    ):  # a row does not show whether it was judged for this one
        others = {each.name for each in CONTAINERS[own.container].runtimes}
        loaders = (runtimes_of(row).keys() & others for row in ranking.rows)
        if unnamed := sum(bool(names) and runtime not in names for names in loaders):
            found += [
                f"Left out though another runtime loads their export: {count(unnamed, 'row')}.",
                own.limits,
            ]
            found.append(f"Rows from before {own.title} was added never name it.")
    return " ".join([*found, "`quantsweep run SPEC --force` measures them again."]) if found else None


def made_elsewhere(row: Row) -> str | None:
    """Returns the path of the checkpoint that a row scored, if quantsweep did not make it."""
    return json.loads(row["settings"] or "{}").get("method", {}).get("path")


def export_command(
    row: Row, runtime: str | None, results: Location | None = None, named: bool = False
) -> str | None:
    """The command that writes a row's files, by default for its first runtime. None if there is nothing to write.

    Its folder is `DIR`, for a script to replace, or else is `named` after the trial.
    """
    if row["imported_from"] or not row["settings"] or made_elsewhere(row):
        return None
    folder = f"./{safe_name(row['model'])}-{row['trial_id'][:8]}" if named else "DIR"
    words = ["quantsweep", "export", row["trial_id"], folder]
    if format := EXPORT_FORMATS.get(runtime or next(iter(runtimes_of(row)), "")):
        words += ["--format", format]
    return shlex.join(words + ([] if results is None else results_option(results)))


def results_option(results: Location) -> list[str]:
    """The words with which a command finds these results from any folder."""
    return ["--results", str(locate(results).resolved())]


def from_anywhere(command: str, results: Location) -> str:
    """Names the results in a command that a message suggests, if it works on them."""
    if _ON_RESULTS.isdisjoint(command.split()[1:2]) or " --results " in command:
        return command
    return f"{command} {shlex.join(results_option(results))}"
