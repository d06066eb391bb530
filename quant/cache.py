"""What a worker keeps between trials, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Holds the entries that every trial needs, such as the reference, and optional ones in the room that is left.

    Optional entries are dropped first, and then the least recently used. An entry that the session's current call
    has asked for is kept whatever its size, since the next trial will ask for it too.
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

    def begin_call(self) -> None:
        """Starts a new call of the session. What earlier calls asked for may now be dropped if the room is needed."""
        self._in_use.clear()

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """Returns the needed entry with this key, and makes it first if it is missing."""
        self._in_use.add(key)
        if key not in self._needed:
            value = make()
            self._needed[key] = (value, size(value))
            self._evict()
        self._needed.move_to_end(key)
        return self._needed[key][0]

    def offer(self, key: Hashable, value: object, size: int) -> None:
        """Keeps an optional entry if there is room for it, and drops older optional ones as needed."""
        if size <= self.room:
            self._optional[key] = (value, size)
            self._optional.move_to_end(key)
            self._evict()

    def pop(self, key: Hashable) -> Any:
        """Removes and returns an optional entry, or returns None if it is missing."""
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
