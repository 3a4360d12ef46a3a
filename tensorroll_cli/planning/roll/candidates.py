"""Candidates, and the few among them that are worth keeping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ..solver import frontier_of, hull_steps

Made = TypeVar("Made")
Whole = TypeVar("Whole")


class Offer(NamedTuple, Generic[Made]):
    bytes: int
    """With what it adds to the header."""
    loss: float
    make: Callable[[], Made]
    """Thousands are offered, and only the chosen ones are spelt out."""


def given(made: Made) -> Callable[[], Made]:
    return lambda: made


def unbeaten(offers: Sequence[Offer[Made]]) -> list[Offer[Made]]:
    return [offers[index] for index in frontier_of(offers)]


def convex(offers: Sequence[Offer[Made]]) -> list[Offer[Made]]:
    """Those that are the best at some price of a byte, smallest first."""
    frontier = frontier_of(offers)
    return [offers[frontier[0]], *(offers[step.to] for step in hull_steps(0, offers, frontier))]


def together(
    menus: Sequence[Sequence[Offer[Made]]], whole: Callable[[list[Made]], Whole], extra: int = 0
) -> list[Offer[Whole]]:
    """The best ways to take one offer from each menu, at every price."""
    frontiers = [frontier_of(menu) for menu in menus]
    steps = [step for item, menu in enumerate(menus) for step in hull_steps(item, menu, frontiers[item])]
    chosen = [menu[frontier[0]] for menu, frontier in zip(menus, frontiers, strict=True)]

    size, loss = extra + sum(part.bytes for part in chosen), sum(part.loss for part in chosen)
    found = [Offer(size, loss, partial(_make, whole, *chosen))]
    for step in sorted(steps, reverse=True):
        chosen[step.item], size = menus[step.item][step.to], size + step.bytes
        found.append(Offer(size, sum([part.loss for part in chosen]), partial(_make, whole, *chosen)))
    return found


def _make(whole: Callable[[list[Made]], Whole], *parts: Offer[Made]) -> Whole:
    return whole([part.make() for part in parts])
