"""Records a row for each trial of a run, in the store and in the run's manifest."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from orchestrator.planning.reuse import ReuseIndex, read_whole
from orchestrator.run.rows import build_row, naming_columns
from orchestrator.store import RunWriter
from orchestrator.store.location import Location
from orchestrator.store.manifest import Manifest, RowRef
from orchestrator.store.reader import Row
from orchestrator.tasks import Hardware, Outcome
from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.models.inputs import work_key


class Recorder:
    """Gives each trial one row. Trials that differ only in their labels are measured once."""

    def __init__(
        self,
        results: Location,
        manifest: Manifest,
        writer: RunWriter,
        trials: Iterable[Trial],
        reusable: ReuseIndex | None,
    ) -> None:
        self._results, self._manifest, self._writer, self._reusable = results, manifest, writer, reusable
        self._open: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            self._open[work_key(trial)].append(trial)
        self.planned = sum(map(len, self._open.values()))
        self.models = {twin.model.name for twins in self._open.values() for twin in twins}
        self._unwritten: list[Row] = []
        self.counts: Counter[str] = Counter()
        """Rows by status."""
        self.reused = 0

    @property
    def open_trials(self) -> list[Trial]:
        """One trial for each measurement that is still to be made."""
        return [twins[0] for twins in self._open.values()]

    def is_open(self, trial: Trial) -> bool:
        """Whether the trial has no row yet."""
        return work_key(trial) in self._open

    def reuse(self, trials: Iterable[Trial], hardware: Collection[Hardware]) -> None:
        """Reuses the rows of those trials that were measured on this hardware before."""
        if self._reusable is None:
            return
        found = {}
        for key in map(work_key, trials):
            matches = [(twin, self._reusable.find(twin, hardware)) for twin in self._open.get(key, ())]
            if answered := [(twin, match) for twin, match in matches if match]:
                found[key] = answered
        repeated = [match.row for answered in found.values() for _, match in answered if not match.current]
        wholes = read_whole(self._results, repeated) if repeated else []
        sources = {id(row): whole for row, whole in zip(repeated, wholes, strict=True)}
        for key, answered in found.items():
            if any(not match.current and sources[id(match.row)] is None for _, match in answered):
                continue  # its file is damaged in a column that the index did not read
            del self._open[key]
            self.reused += len(answered)
            for twin, match in answered:
                if match.current:
                    self._refer(match.row)
                else:
                    self._add(self._repeat(sources[id(match.row)] or {}, twin))

    def record(self, trial: Trial, outcome: Outcome, hardware: Hardware, attempts: int) -> Row:
        """Makes a trial's row from what its worker returned, or from why it returned nothing."""
        first, *twins = self._open.pop(work_key(trial))
        row = build_row(first, outcome, hardware, attempts) | {"run_id": self._manifest.run_id}
        self._add(row)
        for twin in twins:
            self._add(self._repeat(row, twin))
        return row

    def prune(self, trial: Trial, reason: str, evidence: str, hardware: Hardware) -> None:
        """Makes the row of a trial that a search dropped, unless it has a row already."""
        outcome = Outcome(Measurement(status="pruned", error=reason))
        for twin in self._open.pop(work_key(trial), ()):
            row = build_row(twin, outcome, hardware, attempts=0) | {"evidence": evidence}
            earlier = self._reusable and self._reusable.pruned(row["trial_id"], row["trial_key"])
            if earlier and earlier["evidence"] == evidence:
                self._refer(earlier)
            else:
                self._add(row)

    def flush(self) -> None:
        """Stores the rows that were made since the last call, in one write."""
        rows, self._unwritten = self._unwritten, []
        self._writer.add_many(rows)
        self._manifest.rows += map(_row_ref, rows)

    def _repeat(self, source: Row, trial: Trial) -> Row:
        origin = source.get("reused_from") or source["run_id"]
        return source | naming_columns(trial, source["device_name"]) | {"reused_from": origin}

    def _add(self, row: Row) -> None:
        self._unwritten.append(
            row | {"run_id": self._manifest.run_id, "sweep": self._manifest.sweep, "created_at": None}
        )
        self.counts[row["status"]] += 1

    def _refer(self, row: Row) -> None:
        self._manifest.rows.append(_row_ref(row))
        self.counts[row["status"]] += 1


def _row_ref(row: Row) -> RowRef:
    return RowRef(**{name: row[name] for name in RowRef.model_fields})
