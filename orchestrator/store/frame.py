"""Stored rows as a pandas DataFrame."""

import os
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.store.location import locate
from orchestrator.store.order import in_order, newest_per_key
from orchestrator.store.reader import read_rows, require_results
from orchestrator.store.schema import LIGHT_COLUMNS, SCHEMA
from quant.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd


def load_results(
    results: str | os.PathLike[str] = "results",
    *,
    latest: bool = True,
    bulky: bool = False,
    columns: Sequence[str] | None = None,
    since: str | date | None = None,
    **filters: Any,
) -> "pd.DataFrame":
    """The rows of a results folder, oldest first.

    Args:
        results: the folder that `quantsweep run` wrote, or the URL of its bucket.
        latest: keep only the newest row of each `trial_key`. False gives the whole history.
        bulky: add the settings, the per-window and per-clip scores, and the per-layer errors.
        columns: exactly these columns, bulky or not.
        since: only rows made at or after this date or time, which is UTC unless it says otherwise.
        filters: `column=value` or `column=[values]`, such as `model="phi", bits=[4, 8]`; None matches null.
            They are pushed down to Parquet, and so apply before `latest`. Only `status` applies after it,
            so that `status="ok"` never brings back the old score of a trial that has broken since.
    """
    import pandas as pd

    if columns is None:
        columns = SCHEMA.names if bulky else LIGHT_COLUMNS
    wanted = [columns] if isinstance(columns, str) else list(columns)
    for name in [*wanted, *filters]:
        if name not in SCHEMA.names:
            raise InputError(f"there is no column {name!r}; {suggest(name, SCHEMA.names)}")
    status = _matches("status", filters.pop("status")) if latest and "status" in filters else None
    condition = None if since is None else pc.field("created_at") >= _moment(since)
    for name, value in filters.items():
        condition = _matches(name, value) if condition is None else condition & _matches(name, value)

    folder = locate(results)
    require_results(folder)
    needed = dict.fromkeys([*wanted, "trial_key", "created_at", "run_id", "status"])
    table = read_rows(folder, list(needed), condition)
    table = newest_per_key(table) if latest else in_order(table)
    if status is not None:
        table = table.filter(status)
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return table.select(wanted).to_pandas(types_mapper=nullable.get)


def _matches(column: str, wanted: Any) -> pc.Expression:
    values = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    kind = SCHEMA.field(column).type
    try:
        allowed = pa.array(values).cast(kind)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"{column} holds values of type {kind}, so it cannot be {wanted!r}") from error
    return pc.field(column).isin(allowed)


def _moment(since: str | date) -> datetime:
    if isinstance(since, str):
        try:
            since = datetime.fromisoformat(since)
        except ValueError:
            raise InputError(f"since is {since!r}; write it as 2025-01-31 or 2025-01-31T02:00") from None
    moment = since if isinstance(since, datetime) else datetime.combine(since, time())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
