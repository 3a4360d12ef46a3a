"""How long work reports its progress and warnings to whoever started it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Observer:
    """Shows no progress, and logs warnings."""

    @contextmanager
    def stage(self, label: str, total: int, unit: str) -> Iterator[Advance]:
        yield lambda done: None

    def warn(self, message: str) -> None:
        logging.getLogger("tensorroll").warning(message)

    def note(self, message: str) -> None:
        logging.getLogger("tensorroll").info(message)


class _WithoutWarnings(Observer):
    def __init__(self, outer: Observer) -> None:
        self._outer = outer

    @contextmanager
    def stage(self, label: str, total: int, unit: str) -> Iterator[Advance]:
        with self._outer.stage(label, total, unit) as advance:
            yield advance

    def warn(self, message: str) -> None:
        pass

    def note(self, message: str) -> None:
        pass


current: ContextVar[Observer] = ContextVar("observer", default=Observer())  # noqa: B039 (it has no state)


@contextmanager
def stage(label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
    with current.get().stage(label, total, unit) as advance:
        yield advance


@contextmanager
def without_warnings() -> Iterator[None]:
    """For work that only tries something out: its progress shows, and its warnings do not."""
    token = current.set(_WithoutWarnings(current.get()))
    try:
        yield
    finally:
        current.reset(token)


def warn(message: str) -> None:
    current.get().warn(message)


def note(message: str) -> None:
    current.get().note(message)
