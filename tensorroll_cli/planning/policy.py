"""What the planner thinks of each kind of format. The formats themselves state only facts."""

from ..formats.group import GroupFormat
from ..formats.protocol import RowFormat

FEW_BITS = 2.5


def is_slow(format: RowFormat) -> bool:
    """Whether it takes many times as long to encode as the usual ones, and so is tried only near the budget."""
    return format.coding == "codewords"


def needs_statistics(format: RowFormat) -> bool:
    """Whether, without statistics, it harms a model far more than its squared error says.

    Seen on SmolLM2-135M at 3.5 bits. Four levels fit a group only by clipping its largest weights.
    """
    return isinstance(format, GroupFormat) and format.code_bits == 2


def is_very_narrow(format: RowFormat) -> bool:
    """Whether a model in it is seldom usable without statistics. Ternary formats are left out, as they may be exact."""
    return format.coding == "codewords" and format.bits < FEW_BITS
