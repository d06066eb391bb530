"""Spends a budget of bytes on the layers where it removes the most harm."""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Option(NamedTuple):
    """One way to store a layer."""

    size: int
    harm: float


def allocate(options: Mapping[Key, Sequence[Option]], budget: float) -> dict[Key, int]:
    """Returns the index of each layer's chosen option. Options must ascend in size, and the first ones must fit.

    Each step takes the upgrade that removes the most harm per byte, which may skip an option that removes less.
    """
    chosen = dict.fromkeys(options, 0)
    spare = budget - sum(each[0].size for each in options.values())
    steps: list[tuple[float, int, int, int, Key]] = []

    def offer(place: int, key: Key) -> None:
        now = options[key][chosen[key]]
        larger = [(index, each.size - now.size, each.harm) for index, each in enumerate(options[key])]
        affordable = [
            ((harm - now.harm) / price, place, index, price, key)
            for index, price, harm in larger
            if 0 < price <= spare
        ]
        if affordable:
            heapq.heappush(steps, min(affordable))

    for place, key in enumerate(options):
        offer(place, key)
    while steps:
        _, place, index, price, key = heapq.heappop(steps)
        if price <= spare:
            spare -= price
            chosen[key] = index
        offer(place, key)
    return chosen
