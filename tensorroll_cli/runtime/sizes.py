"""Byte counts and durations as people type and read them."""

import re
from decimal import Decimal

from .errors import InputError

NUMBER = r"\d{1,30}(?:\.\d{0,400})?|\.\d{1,400}"
"""Short enough to convert and to print."""
_SIZE = re.compile(rf"({NUMBER})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
TIME_LIMIT_SECONDS = 3600
"""The default of --time-limit."""


def parse_size(text: str) -> int:
    """`MB` is 10^6 bytes, `MiB` 2^20, a bare number is bytes."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise InputError(f"size {text!r}: write a number, with a point and no commas, and a unit: 90MB, 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def show_size(count: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.2f} {unit}"
    return f"{count} B"


def show_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.{1 if seconds >= 0.1 else 3}f} s"


def rounded(count: int, unit: int) -> int:
    return -(-count // unit) * unit
