"""What every back end does."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.safetensors_file import Values
from ..formats import Format
from ..formats.feedback import Guide


@dataclass(frozen=True)
class Encoded:
    blocks: NDArray[np.uint8]
    """[rows, bytes a row]"""
    losses: NDArray[np.float64]
    """Each row's squared error, as the guide weighs it."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def encode(self, values: Values, format: Format, guide: Guide = None) -> Encoded:
        """`values` is a matrix with any strides. A factor turns on error feedback, in the formats with blocks."""

    def decode(self, blocks: NDArray[np.uint8], format: Format) -> NDArray[np.float32]: ...
