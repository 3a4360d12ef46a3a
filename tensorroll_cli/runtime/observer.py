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


current: ContextVar[Observer] = ContextVar("observer", default=Observer())  # noqa: B039 (it has no state)


@contextmanager
def stage(label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
    with current.get().stage(label, total, unit) as advance:
        yield advance


def warn(message: str) -> None:
    current.get().warn(message)


def note(message: str) -> None:
    current.get().note(message)
