"""Many trials: specs, execution on Ray, the result store and its reports."""

from typing import TYPE_CHECKING

from quant import export_lazily

if TYPE_CHECKING:
    from orchestrator.run import run_sweep
    from orchestrator.spec import SweepSpec
    from orchestrator.store import load_results

__all__ = ["SweepSpec", "load_results", "run_sweep"]

export_lazily(
    __name__,
    {
        "orchestrator.run": ["run_sweep"],
        "orchestrator.spec": ["SweepSpec"],
        "orchestrator.store": ["load_results"],
    },
)
