"""The two methods that reports measure the others against, and how a row names its method and runtimes."""

import re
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
    """False under `target_mb`, and for a method that takes no `bits`. The row's `params` then say what it is."""
    from quant.config.catalog import BUILT_IN  # it loads pydantic, which `--help` does without

    info = BUILT_IN.get(row["method"])
    takes_bits = info is None or bool(info.bits) or row["method"] == BASE
    return takes_bits and not re.match(r"[\d.e+-]+MB(_|$)", row["params"] or "")


def method_name(row: Mapping[str, Any]) -> str:
    """Returns a row's method as a spec names it, without the function that its label ends in."""
    return str(row["method"].partition("_")[0] if row["function"] else row["method"])
