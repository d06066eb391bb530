"""Sorts the store into tables: the newest measured row of each trial, one table for each setting."""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.query.goals import SearchPick, search_picks
from orchestrator.query.labels import protocol_words, tell_apart
from orchestrator.query.reliability import simulated
from orchestrator.store.location import Location
from orchestrator.store.logits import has_rounded_logits
from orchestrator.store.manifest import read_manifests
from orchestrator.store.nightly_state import SweepState, read_states
from orchestrator.store.order import Turn, newest_per_key, turn_of
from orchestrator.store.reader import Row, read_rows
from orchestrator.store.schema import COST_COLUMNS, MEASURED, SCHEMA
from orchestrator.text import printable

_COLUMNS = [name for name in SCHEMA.names if name not in ("layer_errors", "window_nll")]
_SETTING = ("model", "protocol", "dtype", "device_name")
_CONTENT = {"model_fingerprint": "checkpoint", "dataset_fingerprint": "version of the dataset"}
ROUNDED_SUFFIX = "_16-bit-logits"


@dataclass
class Table:
    """The rows of one report: a model under one setting, or an imported file."""

    rows: list[Row]
    """The measured rows, in the tables' order. Their `params` tell them apart."""
    unmeasured: list[Row] = field(default_factory=list)
    """Trials that have only ever failed, been skipped or been pruned."""
    failed_since: dict[str, Row] = field(default_factory=dict)
    """This maps a trial key to an attempt that failed or was skipped after the row that is shown."""
    outdated: dict[str, str] = field(default_factory=dict)
    """This maps a trial key to a remark that its row was measured on an older checkpoint or dataset."""
    flags: dict[str, list[str]] = field(default_factory=dict)
    """This maps a trial key to sentences on what a sweep's last night found wrong with it."""
    stopped: dict[str, str] = field(default_factory=dict)
    """This maps a sweep whose newest night stopped with an error to a sentence that says so."""
    searches: list[SearchPick] = field(default_factory=list)
    """What searches with a goal picked among its rows, newest first."""
    set_apart: int = 0
    """How many rows of the same setting have rounded logits, and so lie in a table of their own."""

    @property
    def rounded_logits(self) -> bool:
        """Whether its rows were scored on 16-bit logits. Either all of them were, or none."""
        return bool(self.rows) and has_rounded_logits(self.rows[0])

    @property
    def newest(self) -> Row:
        """The newest row supplies the table's model and setting."""
        return max(self.rows or self.unmeasured, key=turn_of)

    @property
    def model(self) -> str:
        return str(self.newest["model"])

    @property
    def imported_from(self) -> str | None:
        return (self.rows or self.unmeasured)[0]["imported_from"]

    @property
    def setting(self) -> str:
        """Its name among the model's tables: `window512_float32_NVIDIA-H100`."""
        row = self.newest
        words = [word.replace(" ", "").replace("_", "-") for word in protocol_words(row["protocol"])]
        hardware = "-".join((row["device_name"] or "").replace("(R)", "").replace("(TM)", "").split())
        name = "_".join(filter(None, [*words, row["dtype"], hardware]))
        return self.imported_from or name + (ROUNDED_SUFFIX if self.rounded_logits else "")

    def remarks(self, row: Row) -> list[str]:
        """What a reader must know before trusting a measured row."""
        remarks = []
        if older := self.outdated.get(row["trial_key"]):
            remarks.append(older)
        if later := self.failed_since.get(row["trial_key"]):
            verb = "failed" if later["status"] == "failed" else "was skipped"
            remarks.append(f"a later attempt {verb} on {later['created_at']:%Y-%m-%d}: {later['error']}")
        return remarks


def read_index(results: Location, more: Collection[str] = ()) -> pa.Table:
    """What says of every row whether it is current, and `more` columns. It opens every file, so read it once."""
    columns = ["model", "trial_key", "run_id", "created_at", "status", *more]
    return read_rows(results, list(dict.fromkeys(columns)))


def load_tables(
    results: Location, models: Collection[str] | None = None, index: pa.Table | None = None
) -> list[Table]:
    """The tables of these models, newest first. A table without a measured row comes last."""
    wanted = None if models is None else pc.field("model").isin(pa.array(models, pa.string()))
    index = read_index(results) if index is None else index
    index = index if wanted is None else index.filter(wanted)
    is_measured = pc.field("status").isin(MEASURED)
    shown = [newest_per_key(index.filter(is_measured)), newest_per_key(index.filter(~is_measured))]
    # Only the runs that hold a current row are read in full, however long the history is.
    current = pa.concat_tables(shown)["run_id"].unique()
    full = read_rows(results, _COLUMNS, pc.field("run_id").isin(current))
    # A search that reused all its rows holds none, and still has a pick.
    superseded = set(index["run_id"].unique().to_pylist()) - set(current.to_pylist())
    runs = read_manifests(results, lambda run_id: run_id not in superseded)
    full = full if wanted is None else full.filter(wanted)
    measured = {row["trial_key"]: row for row in newest_per_key(full.filter(is_measured)).to_pylist()}

    tables: dict[tuple[object, bool], Table] = defaultdict(lambda: Table([]))
    for row in measured.values():
        row |= dict.fromkeys(COST_COLUMNS if simulated(row) else ())
        tables[_home(row), has_rounded_logits(row)].rows.append(row)
    for row in newest_per_key(full.filter(~is_measured)).to_pylist():
        earlier = measured.get(row["trial_key"])
        if earlier is None:
            only_rounded = (_home(row), True) in tables and (_home(row), False) not in tables
            tables[_home(row), only_rounded].unmeasured.append(row)
        elif row["status"] != "pruned" and turn_of(row) > turn_of(earlier):
            tables[_home(earlier), has_rounded_logits(earlier)].failed_since[row["trial_key"]] = row
    states = read_states(results)
    flags, stopped = _flags(states), _stopped(states)
    own = sorted((row for row in measured.values() if not row["imported_from"]), key=turn_of)
    checkpoints = {row["model"]: row["model_fingerprint"] for row in own}
    for table in tables.values():
        table.rows.sort(key=_order)
        everything = [*table.rows, *table.unmeasured]
        table.flags = {key: flags[key] for row in everything if (key := row["trial_key"]) in flags}
        if not table.imported_from:
            table.stopped, table.searches = stopped, search_picks(runs, everything)
            tell_apart(everything)
            _find_outdated(table, checkpoints.get(table.model))
    ages: dict[object, list[Turn]] = defaultdict(list)
    for (home, rounded), table in tables.items():
        ages[home].append(turn_of(table.newest))
        if rounded and (home, False) in tables:
            tables[home, False].set_apart = len(table.rows)
    # Of one setting's two tables, the one with the right scores comes first, whichever is newer.
    order = sorted(tables, key=lambda key: (bool(tables[key].rows), max(ages[key[0]]), not key[1]))
    return [tables[key] for key in reversed(order)]


def current_rows(rows: list[Row]) -> list[Row]:
    """Keeps those of a dataset's rows that have the same checkpoint and data as the newest."""
    newest = max(rows, key=turn_of)
    return [row for row in rows if all(row[column] == newest[column] for column in _CONTENT)]


def by_dataset(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    """Rows by model and dataset. Only an imported table can hold several models."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["dataset"]].append(row)
    return dict(sorted(groups.items(), key=lambda item: str(item[0])))


def _flags(states: list[SweepState]) -> dict[str, list[str]]:
    flags = defaultdict(list)
    for state in states:
        if verdict := state.verdict:
            night = f"The last nightly run of {state.sweep} ({verdict.run_id})"
            for alarm in (*verdict.alarms, *verdict.doubts):
                flags[alarm.trial_key].append(printable(f"{night} flagged {alarm.text}."))
    return flags


def _stopped(states: list[SweepState]) -> dict[str, str]:
    return {
        state.sweep: printable(
            f"The newest nightly run of {state.sweep} stopped with an error on {error.at:%Y-%m-%d}, so it did not "
            f"check this trial: {' '.join(error.text.split())[:300].rstrip('.')}."
        )
        for state in states
        if (error := state.night_error)
    }


def _find_outdated(table: Table, checkpoint: str | None) -> None:
    """`checkpoint` is the one that the model was last measured with, under any setting."""
    for rows in by_dataset(table.rows).values():
        current = {**max(rows, key=turn_of), "model_fingerprint": checkpoint}
        for row in rows:
            if older := [word for column, word in _CONTENT.items() if row[column] != current[column]]:
                table.outdated[row["trial_key"]] = f"measured on an older {' and '.join(older)}"


def _home(row: Row) -> object:
    return row["imported_from"] or tuple(row[column] for column in _SETTING)


def _order(row: Row) -> tuple[object, ...]:
    costs = [math.inf if row[column] is None else row[column] for column in COST_COLUMNS]
    if row["imported_from"]:  # ties keep the file's order
        return *costs, json.loads(row["settings"])["position"]
    return *costs, row["dataset"] or "", row["method"] or "", row["params"] or "", row["bits"] or 0
