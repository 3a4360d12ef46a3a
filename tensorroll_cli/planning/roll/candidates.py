"""Candidates, and the few among them that are worth keeping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ..solver import frontier_of, hull_steps

Made = TypeVar("Made")
Whole = TypeVar("Whole")


class Candidate(NamedTuple, Generic[Made]):
    bytes: int
    """With what it adds to the header."""
    loss: float
    make: Callable[[], Made]
    """There are thousands, and only the chosen ones are spelt out."""


def given(made: Made) -> Callable[[], Made]:
    return lambda: made


def unbeaten(candidates: Sequence[Candidate[Made]]) -> list[Candidate[Made]]:
    return [candidates[index] for index in frontier_of(candidates)]


def convex(candidates: Sequence[Candidate[Made]]) -> list[Candidate[Made]]:
    """Those that are the best at some price of a byte, smallest first."""
    frontier = frontier_of(candidates)
    return [candidates[frontier[0]], *(candidates[step.to] for step in hull_steps(0, candidates, frontier))]


def spaced(candidates: Sequence[Candidate[Made]], step: float) -> list[Candidate[Made]]:
    """Of some that go up in size: both ends, and between them those that are so many bytes apart."""
    kept = [candidates[0]]
    for candidate in candidates[1:]:
        is_far_enough = candidate.bytes >= kept[-1].bytes + step or candidate.loss < kept[-1].loss / 2
        if is_far_enough or candidate is candidates[-1]:
            kept.append(candidate)
    return kept


def together(
    items: Sequence[Sequence[Candidate[Made]]], whole: Callable[[list[Made]], Whole], extra: int = 0
) -> list[Candidate[Whole]]:
    """The best ways to take one candidate for each item, at every price."""
    frontiers = [frontier_of(choices) for choices in items]
    steps = [step for item, choices in enumerate(items) for step in hull_steps(item, choices, frontiers[item])]
    chosen = [choices[frontier[0]] for choices, frontier in zip(items, frontiers, strict=True)]

    size, loss = extra + sum(part.bytes for part in chosen), sum(part.loss for part in chosen)
    ways = [Candidate(size, loss, partial(_make, whole, *chosen))]
    for step in sorted(steps, reverse=True):
        chosen[step.item], size = items[step.item][step.to], size + step.bytes
        ways.append(Candidate(size, sum([part.loss for part in chosen]), partial(_make, whole, *chosen)))
    return ways


def _make(whole: Callable[[list[Made]], Whole], *parts: Candidate[Made]) -> Whole:
    return whole([part.make() for part in parts])
