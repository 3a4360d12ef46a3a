"""Regular expressions from users and their files. One can backtrack for ever, so another process runs them."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence

from .errors import InputError, TensorRollError

_SECONDS, _SEARCHES_A_SECOND = 2, 20_000
_SEARCH = """import json, re, signal, sys
patterns, names, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)
for search in (re.compile(pattern).search for pattern in patterns):
    print(json.dumps([name for name in names if search(name)]), flush=True)"""


def check_pattern(pattern: str, origin: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{origin}: not a regular expression ({error}); for any text write .*") from error


def matches(patterns: Sequence[str], names: Iterable[str], origin: str) -> list[set[str]]:
    """For each pattern, the names in which it is found."""
    if not patterns:
        return []
    names = list(names)
    given = json.dumps([patterns, names, _SECONDS + len(patterns) * len(names) / _SEARCHES_A_SECOND])
    done = subprocess.run([sys.executable, "-IS", "-c", _SEARCH], input=given, capture_output=True, text=True)
    found = [set(json.loads(line)) for line in done.stdout.splitlines()]
    if done.returncode == -signal.SIGPROF:
        raise InputError(
            f"{origin} '{patterns[min(len(found), len(patterns) - 1)]}' takes too long to match; "
            "write it without a repeat inside a repeat"
        )
    if done.returncode:
        raise TensorRollError(f"{origin}: the patterns could not be matched: {done.stderr.strip()[-200:]}")
    return found
