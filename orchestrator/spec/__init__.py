"""Sweep specs: reading them, checking them, and multiplying their lists."""

from orchestrator.spec.sections import Resources, Search, Tolerances
from orchestrator.spec.selector import Selector
from orchestrator.spec.sweep import SweepSpec

__all__ = ["Resources", "Search", "Selector", "SweepSpec", "Tolerances"]
