"""What a row says besides its main score: its runtimes, the tail of its KL, its KL by position, and its tasks."""

from collections.abc import Iterable

from orchestrator.methods import BASE
from orchestrator.query.answers import answer_facts
from orchestrator.query.labels import number, size_text
from orchestrator.query.sizes import has_file_size, share_of_original, shipped_size
from orchestrator.store.reader import Row
from orchestrator.text import printable


def task_scores(row: Row) -> dict[str, Row]:
    """Maps a heading such as `arc_easy acc` to the row's score."""
    return {printable(f"{score['task']} {score['metric']}"): score for score in row["task_scores"] or ()}


def task_headings(rows: Iterable[Row]) -> list[str]:
    """Each task and metric that any of these rows has."""
    return list(dict.fromkeys(heading for row in rows for heading in task_scores(row)))


def task_text(score: Row | None) -> str:
    """A score with its standard error.

    >>> task_text({"value": 0.75, "stderr": 0.0993})
    '0.750 ± 0.099'
    """
    if not score or score["value"] is None:
        return "–"
    return f"{score['value']:,.3f}" + ("" if score["stderr"] is None else f" ± {score['stderr']:,.3f}")


def context_range(index: int) -> str:
    """The tokens of context that an entry of `position_kl` stands for.

    >>> context_range(0), context_range(3)
    ('1', '8–15')
    """
    return f"{2**index}–{2 ** (index + 1) - 1}" if index else "1"


def details(row: Row, base: Row | None = None) -> list[tuple[str, str]]:
    """Returns a name and a text for each of these facts that the row has. With `base`, tasks show its scores too."""
    found = []
    if row["method"] != BASE:
        if row["runs_on"] is not None:
            found.append(("Runs on", printable("; ".join(row["runs_on"])) or "quantsweep's own loader only"))
        if row["kl_p99"] is not None:
            found.append(("99th percentile of KL", number(row["kl_p99"], 3)))
        if positions := positions_of(row):
            parts = (f"{context_range(index)}: {number(kl, 2)}" for index, kl in positions)
            found.append(("KL by tokens of context", ", ".join(parts)))
        found += answer_facts(row)
    original = task_scores(base) if base else {}
    for heading, score in task_scores(row).items():
        beside = f" (base {task_text(original[heading])})" if heading in original else ""
        found.append((heading, task_text(score) + beside))
    return found


def positions_of(row: Row) -> list[tuple[int, float]]:
    """The entries of `position_kl` with their indexes. A range in which no token was scored is left out."""
    return [(index, kl) for index, kl in enumerate(row["position_kl"] or ()) if kl is not None and kl >= 0]


def file_text(row: Row) -> str | None:
    """The size of the row's files against the download, if it knows them."""
    if not has_file_size(row):
        return None
    share = None if row["method"] == BASE else share_of_original(row)
    return f"{size_text(shipped_size(row))} MB" + (f" ({share:.0%} of the original)" if share else "")
