"""How a sweep is run, as opposed to what it measures."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from orchestrator.tasks import SESSION


@dataclass(frozen=True)
class RunOptions:
    """The options of `quantsweep run`, and those that nightly runs add."""

    results: Path = Path("results")
    address: str | None = None
    """None is RAY_ADDRESS, or else a private Ray on this machine."""
    workers: int | None = None
    force: bool = False
    """Measures again what is stored."""
    only: str | None = None
    in_process: bool = False
    wait: bool = False
    """Waits for nodes that fit, where the cluster has none."""
    kind: Literal["run", "nightly", "recheck"] = "run"
    fresh_since: datetime | None = None
    """Reuses only what was measured at or after this time."""
    trial_keys: Collection[str] | None = None
    """Runs only the trials with these keys, and each in full."""
    session: str = SESSION
    """The class that does the work, as `module:Class`. Benchmarks of the dispatcher replace it."""
