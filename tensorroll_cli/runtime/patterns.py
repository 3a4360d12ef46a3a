"""Regular expressions from users and their files. One can backtrack for ever, so matching has a time limit."""

import math
import re
import time
from collections.abc import Iterable, Sequence

from .errors import InputError

_SECONDS, _SEARCHES_A_SECOND = 2, 20_000
_MOST_COPIES = 100_000
_ESCAPE_OR_PLAIN_BRACE = re.compile(r"(\\N\{[^}]*\}|\\.)|\{(?!\d*,?\d*\})", re.DOTALL)


def _invalid(origin: str, error: Exception) -> InputError:
    return InputError(f"{origin}: not a regular expression ({error}); for any text write .*")


def _too_slow(origin: str, pattern: str) -> InputError:
    return InputError(f"{origin} '{pattern}' takes too long to match; write it without a repeat inside a repeat")


def check_pattern(pattern: str, origin: str) -> None:
    """By the syntax of `re`, which peft uses."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise _invalid(origin, error) from error


def _with_plain_braces(pattern: str) -> str:
    """A brace that begins no count is a plain character to `re`. To `regex` it may begin a fuzzy match."""
    return _ESCAPE_OR_PLAIN_BRACE.sub(lambda match: match[1] or r"\{", pattern)


def _most_copies(pattern: str) -> int:
    """A bound on the copies of any part that `regex` makes: it unrolls repeats as it compiles, with no time limit."""
    of_groups = [int(count or 1) + 1 for count in re.findall(r"\)\s*(?:\+|\{(\d+))", pattern)]
    of_characters = [int(count) for count in re.findall(r"(?<!\))\{(\d+)", pattern)]
    return math.prod(of_groups) * max([1, *of_characters])


def matches(patterns: Sequence[str], names: Iterable[str], origin: str) -> list[set[str]]:
    """For each pattern, the names in which it is found."""
    if not patterns:
        return []
    import regex

    names = list(names)
    deadline = time.process_time() + _SECONDS + len(patterns) * len(names) / _SEARCHES_A_SECOND

    def seconds_left() -> float:
        return max(deadline - time.process_time(), 0)  # `regex` takes a negative time for no limit.

    matched = []
    for pattern in patterns:
        try:
            if _most_copies(pattern) > _MOST_COPIES:
                raise _too_slow(origin, pattern)
            search = regex.compile(_with_plain_braces(pattern)).search
            matched.append({name for name in names if search(name, timeout=seconds_left())})
        except TimeoutError as error:
            raise _too_slow(origin, pattern) from error
        except (regex.error, ValueError, RecursionError) as error:
            raise _invalid(origin, error) from error
    return matched
