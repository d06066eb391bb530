"""The two methods that reports measure the others against, and how a row names its method and runtimes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from quant.targets.registry import RUNTIMES

BASE = "base"
"""The row with this method is that of the unquantized model."""
UNIFORM = "woq"
"""Bits saved are counted against this method, which rounds to evenly spaced levels."""
if TYPE_CHECKING:
    Runtime = str
else:
    Runtime = Literal[*RUNTIMES]


def has_one_width(row: Mapping[str, Any]) -> bool:
    """False for a method that takes no `bits`, such as one that mixes types. Its `params` say what it is."""
    from quant.config.catalog import BUILT_IN  # it loads pydantic, which `--help` does without

    info = BUILT_IN.get(row["method"])
    return info is None or bool(info.bits) or row["method"] == BASE


def method_name(row: Mapping[str, Any]) -> str:
    """Returns a row's method as a spec names it, without the function that its label ends in."""
    return str(row["method"].partition("_")[0] if row["function"] else row["method"])
