"""The record of one run: `runs/<run_id>.json`."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field


class RowRef(BaseModel):
    """A row that a run made or reused. (`run_id`, `trial_key`) finds it in the store."""

    trial_key: str
    trial_id: str
    run_id: str
    """The run that wrote the row: another one, if it was reused."""
    status: str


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
