"""The order of runs and of their rows, which a wrong clock cannot upset.

A run's id starts with a second. That is the second at which it began, unless the results already hold a run of that
second or a later one: then it is the second after that run's. So a run follows every run that was there when it began,
whatever either machine's clock said, and runs from merged folders still fall into the order of their times.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.store.files import RUN_ID
from orchestrator.store.location import Location, locate

Turn = tuple[datetime, datetime, str]
"""A place in the order. What is later has the greater one."""
_SECOND = "%Y%m%d-%H%M%S"


def last_run_id(results: Location) -> str | None:
    """The greatest id of a run in the results. No record is opened, so a damaged one counts too."""
    ids = (path.stem for path in (locate(results) / "runs").files(".json"))
    return max(filter(_second_of, ids), default=None)


def new_run_id(results: Location, now: datetime) -> str:
    """An id that follows those of all the runs in the results."""
    last = _second_of(last_run_id(results) or "")
    second = max(now, last + timedelta(seconds=1)) if last else now
    return f"{second:{_SECOND}}-{secrets.token_hex(3)}"


def turn(run_id: str, moment: datetime) -> Turn:
    """The place of what a run did at this moment. The moment decides only where the ids do not."""
    return _second_of(run_id) or moment, moment, run_id


def turn_of(row: Mapping[str, Any]) -> Turn:
    """The place of a row."""
    return turn(row["run_id"], row["created_at"])


def in_order(table: pa.Table) -> pa.Table:
    """Sorts rows as `turn_of` does, oldest first."""
    return table.take(_indices(table))


def newest_per_key(table: pa.Table, key: Sequence[str] = ("trial_key",)) -> pa.Table:
    """The newest of the rows that agree in these columns, oldest first."""
    order = _indices(table)
    ranked = table.select(key).take(order).append_column("rank", pa.arange(0, table.num_rows))
    last = ranked.group_by(key).aggregate([("rank", "max")])["rank_max"]
    return table.take(order.take(last.combine_chunks().sort()))


def _indices(table: pa.Table) -> pa.Array:
    runs, moments = table["run_id"], table["created_at"]
    distinct = runs.unique()
    seconds = pa.array([_second_of(run or "") for run in distinct.to_pylist()], moments.type)
    second = pc.coalesce(seconds.take(pc.index_in(runs, distinct)), moments)
    keys = pa.table({"second": second, "moment": moments, "run": runs})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])


def _second_of(run_id: str) -> datetime | None:
    """None for an id that holds no second, such as an imported table's."""
    if RUN_ID.fullmatch(run_id):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{run_id[:8]}T{run_id[9:15]}").replace(tzinfo=UTC)
    return None
