"""The two methods that reports measure the others against, and how a row names its method."""

from collections.abc import Mapping
from typing import Any

BASE = "base"
"""The row with this method is that of the unquantized model."""
UNIFORM = "woq"
"""Bits saved are counted against this method, which rounds to evenly spaced levels."""


def method_name(row: Mapping[str, Any]) -> str:
    """Returns a row's method as a spec names it, without the function that its label ends in."""
    return str(row["method"].partition("_")[0] if row["function"] else row["method"])
