"""One run of a sweep: its trials become tasks, and their outcomes become rows."""

from orchestrator.options import RunOptions
from orchestrator.run.sweep import execute, run_sweep

__all__ = ["RunOptions", "execute", "run_sweep"]
