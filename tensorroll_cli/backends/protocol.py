"""What every back end does."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.safetensors_file import Values
from ..formats import Format


@dataclass(frozen=True)
class Encoded:
    blocks: NDArray[np.uint8]
    """[rows, bytes a row]"""
    losses: NDArray[np.float32]
    """Each row's squared error, weighted by the importance."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def encode(self, values: Values, format: Format, importance: NDArray[np.float32] | None = None) -> Encoded:
        """`values` is a matrix with any strides; `importance` has one number, not negative, a column."""

    def decode(self, blocks: NDArray[np.uint8], format: Format) -> NDArray[np.float32]: ...
