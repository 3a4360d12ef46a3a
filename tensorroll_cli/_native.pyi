from typing import Any

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]: ...
def encode(
    instruction_set: str,
    format: str,
    block_size: int,
    block_bytes: int,
    lattice: NDArray[np.uint32],
    values: NDArray[Any],
    dtype: str,
    importance: NDArray[np.float32] | None,
    order: NDArray[np.int32] | None,
    pivots: NDArray[np.float32] | None,
    panels: NDArray[np.float32] | None,
    vectors: NDArray[np.float32] | None,
    gains: NDArray[np.float32] | None,
    blocks: NDArray[np.uint8],
    losses: NDArray[np.float32],
) -> None: ...
def decode(
    instruction_set: str,
    format: str,
    lattice: NDArray[np.uint32],
    blocks: NDArray[np.uint8],
    values: NDArray[np.float32],
) -> None: ...
def multiply(
    instruction_set: str,
    format: str,
    activations: NDArray[np.float32],
    blocks: NDArray[np.uint8],
    out: NDArray[np.float32],
) -> None: ...
def encode_runs(
    instruction_set: str,
    levels: NDArray[np.float32],
    trellis: bool,
    values: NDArray[np.float32],
    stored: NDArray[np.uint8],
) -> None: ...
def decode_runs(
    instruction_set: str,
    levels: NDArray[np.float32],
    trellis: bool,
    stored: NDArray[np.uint8],
    values: NDArray[np.float32],
) -> None: ...
def feed_back_runs(
    instruction_set: str,
    levels: NDArray[np.float32],
    trellis: bool,
    columns: NDArray[np.float32],
    scales: NDArray[np.float32],
    panels: NDArray[np.float32],
    stored: NDArray[np.uint8],
) -> None: ...
def piece_errors(
    instruction_set: str,
    levels: NDArray[np.float32],
    pieces: NDArray[np.float32],
    scales: NDArray[np.float32],
    errors: NDArray[np.float32],
) -> None: ...
def add_product(
    instruction_set: str, left: NDArray[np.float32], right: NDArray[np.float32], out: NDArray[np.float32]
) -> None: ...
def transpose(instruction_set: str, matrix: NDArray[np.float32], out: NDArray[np.float32]) -> None: ...
def sum_squares(
    instruction_set: str,
    matrix: NDArray[np.float32],
    along_rows: bool,
    weights: NDArray[np.float32] | None,
    sums: NDArray[np.float64],
) -> None: ...
def narrow(instruction_set: str, values: NDArray[np.float32], to_bf16: bool, out: NDArray[np.uint16]) -> None: ...
def apply_gates(
    instruction_set: str,
    qubits: int,
    turns: NDArray[np.float32],
    entangled: bool,
    inverse: bool,
    values: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None: ...
def scan(values: NDArray[Any], dtype: str) -> tuple[float, int, int]: ...

class Operator:
    """A matrix that is known by its products. See cpu/operators.h."""

    @staticmethod
    def from_runs(
        instruction_set: str,
        levels: NDArray[np.float32],
        runs: NDArray[np.uint8],
        rows: int,
        columns: int,
        stride: int,
        exact: bool,
        /,
    ) -> Operator: ...
    @staticmethod
    def from_scales(instruction_set: str, scales: NDArray[np.float32], /) -> Operator: ...
    @staticmethod
    def from_places(instruction_set: str, rows: int, places: NDArray[np.int32], /) -> Operator: ...
    @staticmethod
    def from_entries(
        instruction_set: str,
        rows: int,
        columns: int,
        at_rows: NDArray[np.int32],
        at_columns: NDArray[np.int32],
        values: NDArray[np.float32],
        /,
    ) -> Operator: ...
    @staticmethod
    def from_gates(
        instruction_set: str, size: int, qubits: int, turns: NDArray[np.float32], entangled: bool, /
    ) -> Operator: ...
    @staticmethod
    def one_above_another(parts: list[Operator], /) -> Operator: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    def transposed(self) -> Operator: ...
    def repeated(self, count: int, /) -> Operator: ...
    def __matmul__(self, right: Operator, /) -> Operator: ...
    def __add__(self, second: Operator, /) -> Operator: ...
    def multiply(
        self, vectors: NDArray[np.float32], out: NDArray[np.float32], threads: int, exact: bool = False
    ) -> None: ...
    def look_up(self, rows: NDArray[np.int64], out: NDArray[np.float32], threads: int) -> None: ...
