"""Tells which figures of a row cannot be taken at face value."""

import json
import math

from orchestrator.methods import BASE
from orchestrator.store.reader import Row


def is_finite(value: float | None) -> bool:
    """Whether a figure is there, and is a number."""
    return value is not None and math.isfinite(value)


def below_noise(row: Row) -> bool:
    """Whether a quantized trial's KL is less than what computing in its dtype alone causes."""
    kl = row["kl_divergence"]
    return row["method"] != BASE and kl is not None and kl < (row["kl_noise"] or 0)


def within_noise(row: Row, other: Row) -> bool:
    """Whether two KLs differ by less than the larger of their noise floors."""
    floor = max(row["kl_noise"] or 0, other["kl_noise"] or 0)
    return bool(floor and abs(row["kl_divergence"] - other["kl_divergence"]) < floor)


def timed_alike(row: Row, other: Row) -> bool:
    """Whether both were timed under CUDA graphs, or neither was."""
    return bool(row["cuda_graphs"]) == bool(other["cuda_graphs"])


def fell_back_to_eager(row: Row) -> bool:
    """Whether the row was timed without the CUDA graphs that the others of its protocol were timed under."""
    asked = json.loads(row["protocol"] or "{}").get("cuda_graphs")
    return bool(asked and row["time_ms"] is not None and not row["cuda_graphs"])


def simulated(row: Row) -> bool:
    """Whether its arithmetic only imitates another runtime's, so that a time taken here would mislead."""
    return "simulated" in (row["kernel"] or "").split("+")


def never_fit(row: Row) -> bool:
    """Whether the model was too large for the device even when quantized, and so has no time or memory."""
    return bool(row["status"] == "ok" and row["streamed"] and row["time_ms"] is None and not simulated(row))
