"""How a sweep is run, as opposed to what it measures."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from orchestrator.tasks import SESSION


@dataclass(frozen=True)
class RunOptions:
    """The options of `quantsweep run`, and those that nightly runs add."""

    results: str | os.PathLike[str] = Path("results")
    """A folder, or the URL of a bucket."""
    address: str | None = None
    """With None, RAY_ADDRESS is used, and without that a private Ray starts on this machine."""
    workers: int | None = None
    force: bool = False
    """Whether trials that have a stored row are measured again."""
    only: str | None = None
    in_process: bool = False
    wait: bool = False
    """Whether to wait for suitable nodes when the cluster has none."""
    kind: Literal["run", "nightly", "recheck"] = "run"
    fresh_since: datetime | None = None
    """Only rows that were measured at or after this time are reused."""
    trial_keys: Collection[str] | None = None
    """If it is given, only the trials with these keys run, and no search prunes them."""
    session: str = SESSION
    """The class that does the work, as `module:Class`. Benchmarks of the dispatcher replace it."""
    fresh_runs: Collection[str] | None = None
    """If it is given, only what the runs with these ids stored is reused."""
