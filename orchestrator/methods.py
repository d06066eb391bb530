"""The two methods that reports measure the others against, and what a row says of its method."""

import functools
import json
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


def code_width(row: Mapping[str, Any]) -> int | None:
    """The `bits` that the trial asked of every layer. A budget, a GGUF type and a checkpoint ask for none.

    Their `bits` column is then that of some layers only, and their `params` say what they are.
    """
    from quant.config.catalog import BUILT_IN  # it loads pydantic, which `--help` does without

    if row["method"] == BASE:
        asked = True
    elif method := _method_settings(row.get("settings")):
        asked = method.get("bits") is not None
    else:  # an imported row has only its labels
        asked = row["method"] not in BUILT_IN or bool(BUILT_IN[row["method"]].bits)
    return row["bits"] if asked else None


@functools.lru_cache(maxsize=4096)
def _method_settings(settings: str | None) -> dict[str, Any] | None:
    return json.loads(settings or "{}").get("method")


def method_name(row: Mapping[str, Any]) -> str:
    """Returns a row's method as a spec names it, without the function that its label ends in."""
    return str(row["method"].partition("_")[0] if row["function"] else row["method"])
