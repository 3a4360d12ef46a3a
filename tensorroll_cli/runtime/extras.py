"""Refuses work whose optional packages are not installed, without importing them."""

from collections.abc import Sequence
from importlib.util import find_spec

from .errors import UnavailableError


def require_packages(packages: Sequence[str], extra: str, needed_by: str) -> None:
    if lacking := [name for name in packages if find_spec(name) is None]:
        raise UnavailableError(
            f"{needed_by} needs {' and '.join(lacking)}, from the {extra} extra; "
            f"in a clone of tensorroll, run: pip install '.[{extra}]'"
        )
