"""Finds a request that a site takes, by trying few of the many that could be made.

A site may have several rules at once, and may word its refusals in any way. So the words only decide the order of the
tries: a refusal that names an option makes every other try with the same value of that option less promising.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from hpk.base.frozen import frozen

Choice = dict[str, str]  # a value for each option
Refusal = Callable[[Choice], str]  # the site's words, or nothing if it takes the request; it raises to end the search


@frozen
class Option:
    name: str
    values: tuple[str, ...]  # the preferred one first
    words: str  # a pattern for refusals that are about it
    cost: float  # how reluctantly it is changed


def first_taken(options: Sequence[Option], refusal: Refusal) -> Choice | None:
    """A choice that the site takes, with no option changed that need not be. None if it takes none."""
    places = itertools.product(*(range(len(option.values)) for option in options))
    # For each choice that is still to try: how many refusals speak against it, and its cost.
    untried = {each: [0, _cost(options, each)] for each in places}
    while untried:
        best = min(untried, key=untried.__getitem__)
        del untried[best]
        choice = {option.name: option.values[place] for option, place in zip(options, best, strict=True)}
        if not (text := refusal(choice)):
            return _least_changed(options, choice, refusal)
        if named := [index for index, option in enumerate(options) if re.search(option.words, text, re.IGNORECASE)]:
            for other, rank in untried.items():
                rank[0] += all(other[index] == best[index] for index in named)
    return None


def longest_taken(taken: int, wanted: int, is_taken: Callable[[int], bool]) -> int:
    """The greatest number up to `wanted` that is taken, given that `taken` is."""
    if taken >= wanted or is_taken(wanted):
        return wanted
    while wanted - taken > 1:
        middle = (taken + wanted) // 2
        taken, wanted = (middle, wanted) if is_taken(middle) else (taken, middle)
    return taken


def _cost(options: Sequence[Option], places: Sequence[int]) -> float:
    return sum(option.cost + place / 10 for option, place in zip(options, places, strict=True) if place)


def _least_changed(options: Sequence[Option], choice: Choice, refusal: Refusal) -> Choice:
    for option in sorted(options, key=lambda option: -option.cost):
        better = option.values[: option.values.index(choice[option.name])]
        tries = (choice | {option.name: value} for value in better)
        choice = next((each for each in tries if not refusal(each)), choice)
    return choice
