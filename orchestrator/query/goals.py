"""What the searches with a goal picked, and whether that is what their specs asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.choice.goal import Goal
from orchestrator.query.findings import Finding, fate, works
from orchestrator.query.labels import number, size_text, trial_name
from orchestrator.store.manifest import Finalist, Manifest, Pick
from orchestrator.store.reader import Row
from orchestrator.text import printable


@dataclass(frozen=True)
class SearchPick:
    """The row that a search picked on its validation text or, if the goal was not `met`, the closest."""

    sweep: str
    run_id: str
    goal: Goal
    met: bool
    row: Row

    @property
    def aim(self) -> str:
        """The goal in words."""
        return f"{self.goal}{self.goal.runtime and f' under {self.goal.runtime}'}, on the validation text"


def search_picks(runs: Sequence[Manifest], rows: Sequence[Row]) -> list[SearchPick]:
    """Each sweep's last pick on each dataset among these rows, newest first. The runs are given oldest first."""
    found: dict[tuple[str, str], list[SearchPick]] = {}
    for run in (run for run in reversed(runs) if run.picks):
        keys = {reference.trial_key for reference in run.rows}  # a trial's id is the same on other hardware
        for pick in run.picks:
            if row := _row_of(pick, [row for row in rows if row["trial_key"] in keys]):
                picked = SearchPick(run.sweep, run.run_id, _goal_of(run, pick), pick.met, row)
                same = found.setdefault((run.sweep, pick.dataset), [])
                if not same or same[0].run_id == run.run_id:  # a search of several sizes has a pick for each
                    same.insert(0, picked)
    return [each for same in found.values() for each in same]


def missed_goals(run: Manifest, rows: Sequence[Row]) -> list[Finding]:
    """Finds each model and dataset for which no candidate met the goal, or whose pick broke when scored in full."""
    found = []
    for pick in sorted(run.picks, key=lambda pick: (pick.model, pick.dataset)):
        goal, row = _goal_of(run, pick), _row_of(pick, rows)
        asked = ", ".join(
            f"{key} {value}" for key, value in {"runtime": goal.runtime, **goal.limits}.items() if value
        )
        if row and not works(row):
            cause = f"its pick, {trial_name(row)}, is {fate(row)}"
        elif pick.met:
            continue
        else:
            cause = _closest(pick.finalists[0], row) if row else "no candidate could be picked"
        text = f"{pick.model} on {pick.dataset}: the search missed its goal ({asked}); {cause}"
        found.append(Finding(printable(text), row["trial_key"] if row else ""))
    return found


def _goal_of(run: Manifest, pick: Pick) -> Goal:
    goal = Goal.of_search(run.spec.get("search") or {})
    return replace(goal, max_size_mb=pick.max_size_mb or goal.max_size_mb)


def _row_of(pick: Pick, rows: Sequence[Row]) -> Row | None:
    wanted = [(pick.model, pick.dataset, first.trial_id) for first in pick.finalists[:1]]
    return next((row for row in rows if (row["model"], row["dataset"], row["trial_id"]) in wanted), None)


def _closest(finalist: Finalist, row: Row) -> str:
    return (
        f"the closest is {trial_name(row)}, with a file of {size_text(row['file_size_mb'])} MB and a KL of up to "
        f"{number(finalist.upper_bound, 3)} on the validation text"
    )
