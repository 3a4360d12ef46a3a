from typing import Any

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]: ...
def encode(
    instruction_set: str,
    format: str,
    values: NDArray[Any],
    dtype: str,
    importance: NDArray[np.float32] | None,
    blocks: NDArray[np.uint8],
    losses: NDArray[np.float32],
) -> None: ...
def encode_with_feedback(
    instruction_set: str,
    format: str,
    values: NDArray[Any],
    dtype: str,
    order: NDArray[np.int32],
    panels: NDArray[np.float32],
    pivots: NDArray[np.float32],
    importance: NDArray[np.float32],
    blocks: NDArray[np.uint8],
    losses: NDArray[np.float32],
) -> None: ...
def encode_scaled(
    instruction_set: str,
    levels: int,
    group: int,
    half: bool,
    values: NDArray[Any],
    dtype: str,
    order: NDArray[np.int32],
    pivots: NDArray[np.float32],
    panels: NDArray[np.float32] | None,
    blocks: NDArray[np.uint8],
    losses: NDArray[np.float32],
) -> None: ...
def decode(instruction_set: str, format: str, blocks: NDArray[np.uint8], values: NDArray[np.float32]) -> None: ...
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
