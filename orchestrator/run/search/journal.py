"""Keeps every score that a search has computed in `searches/<run_id>.jsonl`, so that later runs can reuse it."""

import contextlib
import json
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from orchestrator.store.files import safe_name
from orchestrator.store.location import Location, locate
from orchestrator.tasks import Hardware


class Journal:
    """Maps the hash of each question to its answer. Answers from other hardware or libraries are not used."""

    def __init__(self, results: Location, run_id: str) -> None:
        self._folder = locate(results) / "searches"
        self._path = self._folder / f"{safe_name(run_id)}.jsonl"
        self.answers: dict[str, tuple[Any, Hardware]] = {}

    def load(
        self, hardware: Collection[Hardware], since: datetime | None, runs: Collection[str] | None
    ) -> None:
        """Reads what earlier runs found. If the hardware is not known yet, answers from any hardware are accepted."""
        for path in self._folder.files(".jsonl"):
            with contextlib.suppress(OSError):
                if (runs is None or path.stem in runs) and (since is None or path.changed_since(since)):
                    for line in path.read().splitlines():
                        self._read(line, hardware, since)

    def _read(self, line: bytes, hardware: Collection[Hardware], since: datetime | None) -> None:
        # A line that a kill cut short is measured again.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            made_on = Hardware(**entry["hardware"])
            fresh = since is None or datetime.fromisoformat(entry["created_at"]) >= since
            if fresh and (made_on in hardware or not hardware):
                self.answers[entry["question"]] = entry["answer"], made_on

    def add(self, question: str, answer: Any, hardware: Hardware) -> None:
        """Keeps an answer."""
        self.answers[question] = answer, hardware
        now = datetime.now(UTC).isoformat()
        entry = {"question": question, "answer": answer, "hardware": vars(hardware), "created_at": now}
        self._path.append(json.dumps(entry) + "\n")
