"""What a user asks of `auto`."""

from dataclasses import dataclass, replace
from typing import Self

from quant.errors import InputError, QuantsweepError

_LARGEST_LIMIT = 1e9


class OutOfReachError(QuantsweepError):
    """No file that the runtime loads can meet the goal."""


@dataclass(frozen=True)
class Goal:
    """A runtime, and the limits that the file must keep."""

    runtime: str
    max_size_mb: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--max-size-mb", self.max_size_mb), ("--max-kl", self.max_kl)):
            if limit is not None and not 0 < limit <= _LARGEST_LIMIT:
                raise InputError(
                    f"{flag} is {limit:g}; it must be a number above 0, and at most {_LARGEST_LIMIT:g}"
                )

    @property
    def has_limit(self) -> bool:
        """Whether the user gave one."""
        return (self.max_size_mb, self.max_kl) != (None, None)

    def or_size(self, size_mb: float) -> Self:
        """This goal, with the size as its limit if it has none."""
        return self if self.has_limit else replace(self, max_size_mb=size_mb)

    def folder_name(self, model: str) -> str:
        """The default name of the export's folder.

        >>> Goal("vllm", 100, 0.05).folder_name("phi")
        'phi-vllm-100MB-kl0.05'
        """
        limits = [self.max_size_mb and f"{self.max_size_mb:.12g}MB", self.max_kl and f"kl{self.max_kl:.12g}"]
        return "-".join([model, self.runtime, *(limit for limit in limits if isinstance(limit, str))])

    def __str__(self) -> str:
        within = "" if self.max_size_mb is None else f" within {self.max_size_mb:,.12g} MB"
        if self.max_kl is None:
            return f"the lowest KL{within}"
        return f"the smallest file{within} with a KL of at most {self.max_kl:.12g}"
