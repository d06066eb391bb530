"""What a check of a device tells the driver. Imports no torch."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    """A check that did not fail."""

    detail: str
    status: Literal["ok", "warning"] = "ok"
    following: tuple[str, ...] = ()
    """The names of further checks to make."""
