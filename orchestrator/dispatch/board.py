"""The pieces that the workers of a run share, as Ray objects. `quant.crew` says how they are used."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.cluster.joined import on_this_node
from quant.crew import Packed

_PAUSE_SECONDS = 0.02
_THREADS = 16  # large values are copied side by side


class Board:
    """Says who computes which piece, and owns the values, so that they outlive the workers that posted them.

    All of it can be computed again, so a board that dies starts empty. A key begins with its model's name.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, Any] = {}
        self._claims: dict[str, int] = {}
        self._posted: Counter[int] = Counter()

    def take(self, seat: int, keys: Sequence[str]) -> int | list[Any]:
        """As `Crew.take`, with references for the values."""
        with self._lock:
            for place, key in enumerate(keys):
                if key not in self._values and key not in self._claims:
                    self._claims[key] = seat
                    return place
            done = next((place for place, key in enumerate(keys) if key not in self._values), len(keys))
            return [self._values[key] for key in keys[:done]]

    def latest(self, keys: Sequence[str]) -> list[Any]:
        with self._lock:
            return [self._values[key] for key in keys if key in self._values][-1:]

    def post(self, seat: int, key: str, value: Packed) -> None:
        """The first value stays, since others may have read it."""
        reference = ray.put(value)
        with self._lock:
            self._values.setdefault(key, reference)
            self._claims.pop(key, None)
            self._posted[seat] += 1

    def drop(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._values.pop(key, None)
                self._claims.pop(key, None)

    def leave(self, seat: int) -> int:
        """Frees what an attempt had claimed, and returns how many pieces it had finished."""
        with self._lock:
            self._claims = {key: owner for key, owner in self._claims.items() if owner != seat}
            return self._posted.pop(seat, 0)

    def clear(self, model: str) -> None:
        with self._lock:
            self._values = {key: value for key, value in self._values.items() if not key.startswith(model)}


def start_board() -> Any:
    """It lives on the driver's node, which the run cannot lose."""
    options = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": _THREADS}
    return ray.remote(num_cpus=0, scheduling_strategy=on_this_node(), **options)(Board).remote()


@dataclass
class Seat:
    """One attempt's place at the board, which is the `Crew` that its worker sees."""

    board: Any
    number: int
    scope: str
    """Names the model and the hardware. Other hardware would round a piece otherwise."""
    dismissed: bool = False

    def take(self, keys: Sequence[str]) -> int | Iterator[Packed]:
        found = ray.get(self.board.take.remote(self.number, self._scoped(keys)))
        return found if isinstance(found, int) else self._read(keys, found)

    def latest(self, keys: Sequence[str]) -> Packed | None:
        return next(self._read(keys, ray.get(self.board.latest.remote(self._scoped(keys)))), None)

    def claim(self, key: str) -> bool:
        return isinstance(self.take([key]), int)

    def post(self, key: str, value: Packed) -> None:
        self.board.post.remote(self.number, self.scope + key, value)

    def drop(self, keys: Sequence[str]) -> None:
        ray.get(self.board.drop.remote(self._scoped(keys)))

    def pause(self) -> None:
        time.sleep(_PAUSE_SECONDS)

    def _scoped(self, keys: Sequence[str]) -> list[str]:
        return [self.scope + key for key in keys]

    def _read(self, keys: Sequence[str], references: list[Any]) -> Iterator[Packed]:
        for key, reference in zip(keys, references, strict=False):
            try:
                yield ray.get(reference)
            except ray.exceptions.ObjectLostError:
                self.drop([key])
                return
