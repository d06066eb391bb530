"""Many trials: specs, execution on Ray, the result store and its reports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.run import run_sweep
    from orchestrator.spec import SweepSpec
    from orchestrator.store import load_results

__all__ = ["SweepSpec", "load_results", "run_sweep"]

# Imported on first use, so that `quantsweep --help` and a worker's start pay for none of them.
_HOMES = {"SweepSpec": "spec", "load_results": "store", "run_sweep": "run"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
