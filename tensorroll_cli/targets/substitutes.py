"""Which format a tensor gets when its rows or its values do not allow the one that was asked for."""

from collections.abc import Iterable, Sequence

from ..formats import BY_BITS, FORMATS
from ..formats.block import BLOCK_FORMATS
from ..formats.protocol import RowFormat, legal
from ..runtime.errors import InputError

_ONLY_ON_REQUEST = ("fp4", "ternary")
"""These codings suit certain GPUs or certain weights, and otherwise lose more than others of their width."""


def no_narrower(wanted: RowFormat, fitting: Iterable[RowFormat], preferred: Sequence[str] = ()) -> list[RowFormat]:
    """The smallest of these that are at least as wide as the wanted one; from the preferred, if there are any."""
    wide_enough = [format for format in fitting if format.bits >= wanted.bits]
    choices = [format for format in wide_enough if format.name in preferred]
    if not choices:
        choices = [format for format in wide_enough if format.coding not in _ONLY_ON_REQUEST]
    return [format for format in choices if format.bits == choices[0].bits]


def nearest_block_format(wanted: RowFormat, columns: int, largest: float) -> RowFormat:
    """The wanted one if it can hold such rows, else the smallest that can and is no narrower."""
    if not wanted.refusal(columns, largest):
        return wanted
    return no_narrower(wanted, legal(BLOCK_FORMATS.values(), columns, largest))[0]


def block_format_for_bits(bits: int, columns: int, largest: float = 0) -> RowFormat:
    """What a short plan or IR means by `bits` in a GGUF file."""
    if bits not in BY_BITS:
        raise InputError(f"no format has {bits} bits; choose from {', '.join(map(str, BY_BITS))}")
    return nearest_block_format(FORMATS[BY_BITS[bits]], columns, largest)
