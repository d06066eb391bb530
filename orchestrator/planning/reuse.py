"""Finds the stored rows that a run can reuse instead of measuring their trials again."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.store import read_rows
from orchestrator.store.location import Location
from orchestrator.store.logits import ROUNDED_LOGITS
from orchestrator.store.order import newest_per_key
from orchestrator.store.reader import Row, among
from orchestrator.tasks import Hardware
from quant.config.trial import Trial
from quant.models.inputs import holds_template

OUT_OF_TIME = "the time budget was used up"
"""A pruned trial with this `cut` in its evidence is taken up again by the next search."""
HARDWARE_COLUMNS = [field.name for field in fields(Hardware)]
_COLUMNS = ["trial_id", "trial_key", "run_id", "status", "created_at", "reused_from", "evidence"]
_REUSABLE = ("ok", "collapsed", "skipped")


@dataclass(frozen=True)
class Match:
    """A stored row that can be reused for a trial."""

    row: Row
    """Only the columns that identify the row are read."""
    current: bool
    """Whether reports already show it for the trial. If not, it must be repeated under the trial's labels."""


def hardware_of(row: Row) -> Hardware:
    """Where and with what a row was measured."""
    return Hardware(*(row[name] for name in HARDWARE_COLUMNS))


class ReuseIndex:
    """An index of the rows that some trials could reuse, as the store was when the run began."""

    def __init__(
        self,
        results: Location,
        trials: Sequence[Trial],
        since: datetime | None = None,
        runs: Collection[str] | None = None,
    ) -> None:
        ids, labels = {trial.trial_id for trial in trials}, {trial.model.name for trial in trials}
        ours = among("trial_id", ids) | among("model", labels)
        wanted = ours & pc.field("imported_from").is_null() & (pc.field("status") != "failed")
        # A plug-in may have computed in 16 bits without its id showing it.
        wanted &= ~ROUNDED_LOGITS
        if since is not None:
            wanted &= pc.field("created_at") >= pa.scalar(since, pa.timestamp("us", tz="UTC"))
        if runs is not None:
            wanted &= among("run_id", runs)
        self._with_template = {trial.trial_id for trial in trials if holds_template(trial)}
        alike = [*HARDWARE_COLUMNS, *["settings"] * bool(self._with_template)]
        table = read_rows(results, _COLUMNS + alike, wanted)
        # A year of nightly runs repeats each of these many times, and only the last one counts.
        table = table.append_column("copy", table["reused_from"].is_valid())
        table = newest_per_key(table, ["trial_id", "trial_key", "status", "copy", *alike])
        table = table.append_column("rank", pa.arange(0, table.num_rows))

        self._sources: dict[tuple[str, object], dict[Hardware, Row]] = defaultdict(dict)
        self._newest: dict[str, Row] = {}
        self._pruned: dict[tuple[str, str], Row] = {}
        for row in table.to_pylist():
            if row["status"] == "pruned":
                self._pruned[row["trial_id"], row["trial_key"]] = row
            elif row["status"] in _REUSABLE:
                self._newest[row["trial_key"]] = row
                sources, hardware = self._sources[self._work(row)], hardware_of(row)
                # A copy is as old as what it repeats, so it cannot stand for a fresh measurement.
                if not row["copy"] or (since is None and hardware not in sources):
                    sources[hardware] = row

    def _work(self, row: Row) -> tuple[str, object]:
        """A row's trial, with the chat templates and the card that the size of its file counts."""
        if row["trial_id"] not in self._with_template:
            return row["trial_id"], None
        try:
            model = json.loads(row["settings"])["model"]
            return row["trial_id"], (model.get("chat_template"), model.get("card"))
        except (TypeError, ValueError, KeyError, AttributeError):
            return row["trial_id"], "unknown"

    def find(self, trial: Trial, hardware: Collection[Hardware]) -> Match | None:
        """The newest measurement of this trial on any of this hardware."""
        work = trial.trial_id, trial.model.unfingerprinted if holds_template(trial) else None
        sources = [row for made_on, row in self._sources.get(work, {}).items() if made_on in hardware]
        if not sources:
            return None
        source = max(sources, key=lambda row: row["rank"])
        shown = self._newest.get(trial.trial_key(source["device_name"]))
        if (
            shown is not None
            and self._work(shown) == work
            and hardware_of(shown) == hardware_of(source)
            and shown["rank"] >= source["rank"]
        ):
            return Match(shown, current=True)
        return Match(source, current=False)

    def pruned(self, trial_id: str, trial_key: str) -> Row | None:
        """The row that an earlier search left when it dropped this trial."""
        return self._pruned.get((trial_id, trial_key))


def read_whole(results: Location, rows: Sequence[Row]) -> list[Row | None]:
    """Reads every column of the rows with these `run_id`, `trial_key` and `trial_id`. A missing row gives None."""
    names = ("run_id", "trial_key", "trial_id")
    run_ids, keys, _ = ({row[name] for row in rows} for name in names)
    table = read_rows(results, filter=among("run_id", run_ids) & among("trial_key", keys))
    found = {tuple(row[name] for name in names): row for row in table.sort_by("created_at").to_pylist()}
    return [found.get(tuple(row[name] for name in names)) for row in rows]
