"""The failures that users are told of, each with its exit status."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches
from typing import IO


class TensorRollError(Exception):
    """A run, a verification or a gate failed."""

    exit_status = 1


class InputError(TensorRollError):
    """Bad usage or input."""

    exit_status = 2


class DamagedError(InputError):
    """An artifact is not as it was written."""


class OccupiedError(InputError):
    """The output would replace something that we did not write, or that has changed since."""


class CapError(InputError):
    """The memory cap is too small."""


class UnavailableError(TensorRollError):
    """A toolchain that was asked for cannot be used on this host."""

    exit_status = 3

    def __init__(self, message: str, *causes: str) -> None:
        super().__init__(message)
        self.causes = causes
        """Short names for scripts, such as `no-driver`."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a wrong name: the valid name most like it, or the first few."""
    by_lower_case = {known.lower(): known for known in valid}
    if close := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]}?"
    return f"choose from {some(by_lower_case.values(), 16)}"


def some(names: Iterable[str], most: int = 4) -> str:
    """A list of names, cut short."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def describe_exit(status: int, log: IO[str]) -> str:
    """A child process's signal or exit status, and the last line that it wrote."""
    log.seek(0)
    last = "".join(f": {line[:200]}" for line in log.read().strip().splitlines()[-1:])
    return f"{signal.strsignal(-status) if status < 0 else f'exit status {status}'}{last}"
