"""The most that any input may hold. Each is above what a mixture of experts with 10^12 weights needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from .errors import InputError


class LimitError(InputError):
    """An input is past a limit."""


@dataclass
class Limit:
    most: int
    unit: str
    remedy: str

    def refusal(self, subject: object) -> LimitError:
        return LimitError(f"{subject} is past the limit of {self.most:,} {self.unit}; {self.remedy}")

    def check(self, subject: object, count: int) -> None:
        if count > self.most:
            raise self.refusal(subject)


HEADER_BYTES = Limit(2 * 10**9, "bytes in a header", "if the file is undamaged, divide its tensors among several")
CARRIED_BYTES = Limit(10**9, "bytes of files beside the weights", "move the large ones out of its folder")
DOCUMENT_BYTES = Limit(8 * 10**9, "bytes of JSON", "check that it is the right file, or divide the work")
NESTING = Limit(128, "levels of JSON nesting", "flatten it, or write the file again")
TENSORS = Limit(1 << 22, "tensors", "divide them among several files, and work on each")
ITEMS = Limit(1 << 24, "GGUF keys, or items in one array", "download or build the file again")
AXES = Limit(64, "axes", "reshape the tensor")
VALUES = Limit(1 << 40, "values in a tensor", "correct the shape, or divide the tensor")
HEAD_SIZE = Limit(1 << 16, "values in an attention head", "correct head_dim or hidden_size")
SPECIAL_TOKENS = Limit(1 << 20, "special tokens", "correct it")
OPS = Limit(1 << 24, "ops", "divide the work among several IRs")
LEAVES = Limit(1 << 16, "leaves in one value", "give a smaller depth, or SLICE the value first")
HEIGHT = Limit(32, "forms within one another", "RECONSTRUCT the value first")
MOST_DEPTH = 12
"""Of one roll."""
MOST_RANK = 1 << 20
"""Of the factors that --rank asks for."""
MOST_BYTES = (1 << 63) - 1
"""Of any size or offset that a document states."""


def check_shape(subject: object, shape: Sequence[int]) -> None:
    """An empty axis counts as 1, so that it hides no other. It stops early, as a product of huge numbers is slow."""
    AXES.check(subject, len(shape))
    count = 1
    for length in shape:
        count *= abs(length) or 1
        if count > VALUES.most:
            raise VALUES.refusal(subject)
