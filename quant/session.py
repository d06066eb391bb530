"""The path under which the first release exported these names."""

from quant.runtime.session import Session
from quant.runtime.tokens import RACE_WINDOW

__all__ = ["RACE_WINDOW", "Session"]
