"""What a worker keeps between trials, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Holds what every trial needs, such as the reference, and in the room that is left, optional entries.

    Optional entries are dropped first, and then whatever was used longest ago. What the current job has asked
    for stays whatever its size, since the next trial will ask for the same.
    """

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes = budget_bytes
        self._needed: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._optional: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._in_use: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._needed or key in self._optional

    @property
    def room(self) -> float:
        """The size of the largest optional entry that would be kept."""
        return self.budget_bytes - sum(size for _, size in self._needed.values())

    @property
    def unused(self) -> float:
        """The bytes that an entry can take without any other being dropped."""
        return self.room - sum(size for _, size in self._optional.values())

    def begin_job(self) -> None:
        """Lets go of what earlier jobs asked for, should the room be needed."""
        self._in_use.clear()

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """The entry of that key, which is made if it is missing."""
        self._in_use.add(key)
        if key not in self._needed:
            value = make()
            self._needed[key] = (value, size(value))
            self._evict()
        self._needed.move_to_end(key)
        return self._needed[key][0]

    def offer(self, key: Hashable, value: object, size: int) -> None:
        """Keeps an optional entry if there is room for it, at the cost of older optional ones."""
        if size <= self.room:
            self._optional[key] = (value, size)
            self._optional.move_to_end(key)
            self._evict()

    def pop(self, key: Hashable) -> Any:
        """Takes an optional entry out, or returns None."""
        return self._optional.pop(key, (None, 0))[0]

    def make_room(self, size: int) -> None:
        """Drops optional entries until one of this size would fit beside the rest."""
        while self._optional and size > self.unused:
            self._optional.popitem(last=False)

    def clear(self) -> None:
        self._needed.clear()
        self._optional.clear()

    def _evict(self) -> None:
        self.make_room(0)
        for key in [key for key in self._needed if key not in self._in_use]:
            if self.room < 0:
                del self._needed[key]
