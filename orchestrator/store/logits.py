"""Recognizes the rows of format 1 whose logits were rounded to 16 bits. That made their scores worse.

Such rows open and export, but they are never reused, and they are compared only with each other.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from orchestrator.store.schema import MEASURED

_16_BITS = ("bfloat16", "float16")

LOGITS_COLUMNS = ("status", "logits_dtype", "dtype", "compute_dtype")
"""The columns that `has_rounded_logits` reads."""

ROUNDED_LOGITS = (
    pc.field("status").isin(MEASURED)
    & pc.field("logits_dtype").is_null()
    & (pc.field("dtype").isin(_16_BITS) | pc.field("compute_dtype").isin(_16_BITS))
)
"""`has_rounded_logits` as a filter."""


def has_rounded_logits(row: Mapping[str, Any]) -> bool:
    """Whether the row holds scores that were taken from 16-bit logits."""
    in_16_bits = row["dtype"] in _16_BITS or row["compute_dtype"] in _16_BITS
    return row["status"] in MEASURED and row["logits_dtype"] is None and in_16_bits
