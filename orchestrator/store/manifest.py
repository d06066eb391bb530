"""The record of one run: `runs/<run_id>.json`."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, Field

from orchestrator.store.files import RUN_ID, check_format, report_damage, safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.order import Turn, turn
from orchestrator.store.place import Place


class RowRef(BaseModel):
    """A row that a run made or reused. (`run_id`, `trial_key`) finds it in the store."""

    trial_key: str
    trial_id: str
    run_id: str
    """This run wrote the row. For a reused row, it is an earlier run."""
    status: str


class Finalist(BaseModel):
    """A trial that a search scored in full, with its figures on the validation text."""

    trial_id: str
    windows: int
    """It is 0, and the next two are None, for the only candidate of one of several sizes."""
    kl: float | None
    upper_bound: float | None
    """The KL is below this at the search's confidence."""
    forecast: float | None = None
    """The estimate of its KL before it was quantized."""
    untuned_kl: float | None = None
    tuned_kl: float | None = None
    """Its KL before and after tuning, if that was tried. The better version is the finalist."""


class Pick(BaseModel):
    """What a search with a goal found for one model and dataset."""

    model: str
    dataset: str
    candidates: int
    raced: int
    """This many of the candidates were quantized and scored on the validation text."""
    finalists: list[Finalist]
    """The first is the pick. There are none if no candidate could be scored."""
    met: bool
    """Whether the pick is within the limits. If not, it is the candidate that came closest."""
    max_size_mb: float | None = None
    """The limit on the pick's file, where the search has several."""


class Manifest(BaseModel):
    """What a run was asked to do, where it ran, and how far it got."""

    format_version: int = 1
    run_id: str
    sweep: str
    kind: Literal["run", "nightly", "recheck"] = "run"
    """A `recheck` is a nightly run's second measurement of some trials."""
    state: Literal["running", "done", "interrupted", "error"] = "running"
    """`done` means that every planned trial has a row, failed or not."""
    started_at: datetime
    finished_at: datetime | None = None
    spec: dict[str, Any]
    environment: dict[str, Any] = Field(default_factory=dict)
    planned: int = 0
    rows: list[RowRef] = Field(default_factory=list)
    picks: list[Pick] = Field(default_factory=list)

    @property
    def turn(self) -> Turn:
        """Its place among the runs. `started_at` alone is only as good as one machine's clock."""
        return turn(self.run_id, self.started_at)


def write_manifest(results: Location, manifest: Manifest) -> None:
    """Replaces the run's manifest atomically."""
    path = locate(results) / "runs" / f"{safe_name(manifest.run_id)}.json"
    path.write(manifest.model_dump_json(indent=1).encode())


def read_manifests(results: Location, wanted: Callable[[str], bool] = lambda name: True) -> list[Manifest]:
    """The runs' records whose files have a `wanted` name, oldest first. A damaged one is left out with a warning."""
    runs = locate(results) / "runs"
    return _in_order(runs.map(_read, [path for path in runs.files(".json") if wanted(path.stem)]))


def newest_manifests(results: Location) -> Iterator[Manifest]:
    """The runs' records, newest first. Each is read only when it is reached."""
    paths = (locate(results) / "runs").files(".json")
    dated = all(RUN_ID.fullmatch(path.stem) for path in paths)
    for _, same_second in groupby(reversed(paths), lambda path: dated and path.stem.rpartition("-")[0]):
        yield from reversed(_in_order(map(_read, same_second)))


def _read(path: Place) -> Manifest | None:
    try:
        record = json.loads(path.read())
        if isinstance(record, dict) and isinstance(record.get("format_version"), int):
            check_format(path, record["format_version"])
        return Manifest.model_validate(record)
    except (OSError, ValueError) as error:
        report_damage(path, error)
        return None


def _in_order(manifests: Iterable[Manifest | None]) -> list[Manifest]:
    return sorted(filter(None, manifests), key=lambda manifest: manifest.turn)
