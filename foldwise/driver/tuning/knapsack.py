"""The choice of an option for each layer that saves most time within an error, if errors add up."""

import heapq
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class Option(NamedTuple):
    seconds: float
    error: float


def fastest_within(options: Mapping[K, Mapping[str, Option]], allowance: float) -> dict[K, str]:
    """Each starts at its first option, which has no error. The change that saves most for its error is made next."""
    items = list(options)
    chosen = {item: next(iter(options[item])) for item in items}
    changes: list[tuple[float, int, str, str]] = []

    def offer(number: int) -> None:
        now = options[items[number]][current := chosen[items[number]]]
        for name, other in options[items[number]].items():
            if other.seconds < now.seconds:
                price = (other.error - now.error) / (now.seconds - other.seconds)
                heapq.heappush(changes, (price, number, current, name))

    for number in range(len(items)):
        offer(number)
    while changes:
        _, number, current, name = heapq.heappop(changes)
        item = items[number]
        if chosen[item] == current and (more := options[item][name].error - options[item][current].error) <= allowance:
            chosen[item], allowance = name, allowance - more
            offer(number)
    return chosen
