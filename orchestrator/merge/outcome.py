"""What a merge did."""

from dataclasses import dataclass, field


@dataclass
class Merged:
    """What became of one source folder."""

    source: str
    rows: int = 0
    known_rows: int = 0
    """The destination held this many of its rows already."""
    files: int = 0
    """This many manifests, logs, search journals and nightly states were added or brought up to date."""
    notes: list[str] = field(default_factory=list)
    unreconciled: list[str] = field(default_factory=list)
