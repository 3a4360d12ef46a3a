"""Candidates, and the few among them that are worth keeping."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..solver import Option, frontier_of, hull_steps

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


def options(offers: Sequence[Offer[Made]]) -> list[Option]:
    return [Option(offer.bytes, offer.loss) for offer in offers]


def unbeaten(offers: Sequence[Offer[Made]]) -> list[Offer[Made]]:
    return [offers[index] for index in frontier_of(options(offers))]


def convex(offers: Sequence[Offer[Made]]) -> list[Offer[Made]]:
    """Those that are the best at some price of a byte, smallest first."""
    frontier = frontier_of(menu := options(offers))
    return [offers[frontier[0]], *(offers[step.to] for step in hull_steps(0, menu, frontier))]


def together(
    menus: Sequence[Sequence[Offer[Made]]], whole: Callable[[list[Made]], Whole], extra: int = 0
) -> list[Offer[Whole]]:
    """The best ways to take one offer from each menu, at every price."""
    frontiers = [frontier_of(options(menu)) for menu in menus]
    steps = [step for item, menu in enumerate(menus) for step in hull_steps(item, options(menu), frontiers[item])]
    chosen = [menu[frontier[0]] for menu, frontier in zip(menus, frontiers, strict=True)]

    def offer(parts: tuple[Offer[Made], ...]) -> Offer[Whole]:
        size, loss = sum(part.bytes for part in parts), sum(part.loss for part in parts)
        return Offer(extra + size, loss, lambda: whole([part.make() for part in parts]))

    found = [offer(tuple(chosen))]
    for step in sorted(steps, reverse=True):
        chosen[step.item] = menus[step.item][step.to]
        found.append(offer(tuple(chosen)))
    return found
