"""Whether a run's search found what its spec asked for."""

from collections.abc import Sequence

from orchestrator.query.findings import Finding, fate, works
from orchestrator.query.labels import number, trial_name
from orchestrator.store.manifest import Finalist, Manifest, Pick
from orchestrator.store.reader import Row
from orchestrator.text import printable

_GOAL = ("runtime", "max_size_mb", "max_kl")


def missed_goals(run: Manifest, rows: Sequence[Row]) -> list[Finding]:
    """Finds each model and dataset for which no candidate met the goal, or whose pick broke when scored in full."""
    search = run.spec.get("search") or {}
    goal = ", ".join(f"{key} {search[key]}" for key in _GOAL if search.get(key) is not None)
    found = []
    for pick in sorted(run.picks, key=lambda pick: (pick.model, pick.dataset)):
        row = _row_of(pick, rows)
        if row and not works(row):
            cause = f"its pick, {trial_name(row)}, is {fate(row)}"
        elif pick.met:
            continue
        else:
            cause = _closest(pick.finalists[0], row) if row else "no candidate could be picked"
        text = f"{pick.model} on {pick.dataset}: the search missed its goal ({goal}); {cause}"
        found.append(Finding(printable(text), row["trial_key"] if row else ""))
    return found


def _row_of(pick: Pick, rows: Sequence[Row]) -> Row | None:
    wanted = [(pick.model, pick.dataset, first.trial_id) for first in pick.finalists[:1]]
    return next((row for row in rows if (row["model"], row["dataset"], row["trial_id"]) in wanted), None)


def _closest(finalist: Finalist, row: Row) -> str:
    return (
        f"the closest is {trial_name(row)}, with a file of {number(row['file_size_mb'])} MB and a KL of up to "
        f"{number(finalist.upper_bound, 3)} on the validation text"
    )
