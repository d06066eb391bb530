"""What a worker keeps between trials, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Drops what was used longest ago. The newest entry stays whatever its size, since a trial needs it."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """The entry of that key, made if need be."""
        if key not in self._entries:
            value = make()
            self.put(key, value, size(value))
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        self._entries[key] = (value, size)
        self._entries.move_to_end(key)
        total = sum(size for _, size in self._entries.values())
        while total > self.budget_bytes and len(self._entries) > 1:
            total -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: Hashable) -> Any:
        """Takes an entry out, or gives None."""
        return self._entries.pop(key, (None, 0))[0]

    def clear(self) -> None:
        self._entries.clear()
