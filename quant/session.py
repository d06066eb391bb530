"""The path under which the first release exported these names."""

from quant.runtime.tokens import RACE_WINDOW
from quant.runtime.session import Session

__all__ = ["RACE_WINDOW", "Session"]
