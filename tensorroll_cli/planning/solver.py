"""The multiple-choice knapsack: one candidate for each item, with the least loss that fits.

Taking steps along each item's convex hull, best value first, is all but optimal among items that are small beside
the budget. It is not for large ones, such as an embedding, so the largest get a dynamic programme on top of it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

_LARGE_ITEMS = 48
_CELLS = 1 << 15
_TOO_CLOSE = 0.05
_CURVE_STEP = 1.03


class Cost(NamedTuple):
    bytes: int
    loss: float


class _Step(NamedTuple):
    value: float
    """Loss saved for each byte."""
    item: int
    to: int
    bytes: int


class Priced(Protocol):
    @property
    def bytes(self) -> int: ...

    @property
    def loss(self) -> float: ...


Candidates = Sequence[Priced]


def frontier_of(candidates: Candidates) -> list[int]:
    """The candidates that no other beats, smallest first."""
    kept: list[int] = []
    for index in sorted(
        range(len(candidates)), key=[(candidate.bytes, candidate.loss) for candidate in candidates].__getitem__
    ):
        if not kept or candidates[index].loss < candidates[kept[-1]].loss:
            kept.append(index)
    return kept


def _value(small: Priced, large: Priced) -> float:
    return (small.loss - large.loss) / (large.bytes - small.bytes)


def hull_steps(item: int, candidates: Candidates, frontier: list[int]) -> list[_Step]:
    hull: list[int] = []
    for index in frontier:
        while len(hull) > 1 and _value(candidates[hull[-2]], candidates[hull[-1]]) <= _value(
            candidates[hull[-1]], candidates[index]
        ):
            hull.pop()
        hull.append(index)
    return [
        _Step(_value(candidates[a], candidates[b]), item, b, candidates[b].bytes - candidates[a].bytes)
        for a, b in pairwise(hull)
    ]


def solve(items: Sequence[Candidates], budget: int, slack: int | None = None) -> list[int]:
    """An index into each item's candidates. The budget must hold every item's smallest.

    Of choices whose losses are too close for their measurement to tell apart, one that leaves at most `slack`
    bytes unused is preferred.
    """
    frontiers = [frontier_of(candidates) for candidates in items]
    chosen = [frontier[0] for frontier in frontiers]
    floors = [candidates[index] for candidates, index in zip(items, chosen, strict=True)]
    spans = [
        candidates[frontier[-1]].bytes - candidates[frontier[0]].bytes
        for candidates, frontier in zip(items, frontiers, strict=True)
    ]
    spare = budget - sum(floor.bytes for floor in floors)
    if spare >= sum(spans):
        return [frontier[-1] for frontier in frontiers]

    by_size = sorted(range(len(items)), key=lambda item: -spans[item])
    large, small = by_size[:_LARGE_ITEMS], by_size[_LARGE_ITEMS:]
    steps = sorted((step for item in small for step in hull_steps(item, items[item], frontiers[item])), reverse=True)

    # saved[c] is the most loss that spending c cells of bytes can save; at first, among the small items alone.
    cell_bytes = max(-(-spare // _CELLS), 1)
    cells = spare // cell_bytes + 1
    taken = np.searchsorted(np.cumsum([step.bytes for step in steps]), np.arange(cells) * cell_bytes, side="right")
    saved = np.cumsum([0.0, *(step.value * step.bytes for step in steps)])[taken]
    saved[-(-sum(step.bytes for step in steps) // cell_bytes) + 1 :] = -np.inf

    def cost(item: int, index: int) -> int:
        return -(-(items[item][index].bytes - floors[item].bytes) // cell_bytes)

    picks = []
    for item in large:
        before, pick = saved.copy(), np.full(cells, chosen[item], np.int16)
        for index in frontiers[item][1:]:
            used = cost(item, index)
            if used < cells:
                candidate = before[: cells - used] + (floors[item].loss - items[item][index].loss)
                np.copyto(pick[used:], index, where=candidate > saved[used:])
                np.maximum(saved[used:], candidate, out=saved[used:])
        picks.append(pick)

    cell = int(saved.argmax())
    if slack is not None:
        first = min(max((spare - slack) // cell_bytes + len(large), 0), cells - 1)
        fuller = first + int(saved[first:].argmax())
        # Loss that no choice removes, such as a pinned tensor's, excuses nothing.
        removable = sum(
            floor.loss - candidates[last].loss
            for floor, candidates, (*_, last) in zip(floors, items, frontiers, strict=True)
        )
        if saved[cell] - saved[fuller] <= _TOO_CLOSE * (removable - saved[cell]):
            cell = fuller
    for item, pick in zip(reversed(large), reversed(picks), strict=True):
        chosen[item] = int(pick[cell])
        cell -= cost(item, chosen[item])
    for step in steps[: taken[cell]]:
        chosen[step.item] = step.to
    return _spend_the_rest(items, frontiers, chosen, budget)


def _spend_the_rest(
    items: Sequence[Candidates], frontiers: list[list[int]], chosen: list[int], budget: int
) -> list[int]:
    spare = budget - sum(candidates[index].bytes for candidates, index in zip(items, chosen, strict=True))
    upgrades = [
        (_value(candidates[now], candidates[index]), item, index)
        for item, (candidates, now) in enumerate(zip(items, chosen, strict=True))
        for index in frontiers[item]
        if 0 < candidates[index].bytes - candidates[now].bytes <= spare
    ]
    for _, item, index in sorted(upgrades, reverse=True):
        extra = items[item][index].bytes - items[item][chosen[item]].bytes
        if 0 < extra <= spare:
            chosen[item], spare = index, spare - extra
    return chosen


def curve_of(items: Sequence[Candidates], fixed_bytes: int) -> tuple[tuple[int, float], ...]:
    """The least loss at sizes about 3% apart, smallest first, by steps along the hulls."""
    frontiers = [frontier_of(candidates) for candidates in items]
    steps = sorted(
        step for item, candidates in enumerate(items) for step in hull_steps(item, candidates, frontiers[item])
    )
    largest = [candidates[frontier[-1]] for candidates, frontier in zip(items, frontiers, strict=True)]
    # From the large end, where a small loss is not the difference of two large ones.
    size, loss = (
        fixed_bytes + sum(candidate.bytes for candidate in largest),
        sum(candidate.loss for candidate in largest),
    )
    points = [(size, loss)]
    for step in steps:
        if size < points[-1][0] > _CURVE_STEP * (size - step.bytes):
            points.append((size, loss))
        size, loss = size - step.bytes, loss + step.value * step.bytes
    if steps:
        points.append((size, loss))
    return tuple((size, float(f"{loss:.4g}")) for size, loss in reversed(points))


def marginal_value(items: Sequence[Candidates], chosen: Sequence[int]) -> float:
    """About what one more byte would save: the price at which the runners-up lost."""
    values = [
        _value(candidates[now], option)
        for candidates, now in zip(items, chosen, strict=True)
        for option in candidates
        if option.bytes > candidates[now].bytes
    ]
    return max([0.0, *values])
