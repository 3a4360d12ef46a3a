"""The native kernels, on this processor."""

import os
import platform
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..formats.arrays import Floats
from ..formats.forms.transforms import sampled
from ..formats.hessian import Importance
from ..formats.kernels import RUN, Blocks, Encoded, Gates, RunCode
from ..formats.protocol import RowFormat
from ..runtime.errors import UnavailableError
from ..sources.tensor import Values, dtype_of
from .protocol import Settings, kernel_importance


class CpuBackend:
    name, batch_values = "cpu", 0

    def __init__(self, instruction_set: str | None = None) -> None:
        usable = _native.instruction_sets()
        self.instruction_set = instruction_set or os.environ.get("TENSORROLL_INSTRUCTION_SET") or usable[0]
        if self.instruction_set not in usable:
            raise UnavailableError(
                f"this processor runs {', '.join(usable)}, not {self.instruction_set}; unset TENSORROLL_INSTRUCTION_SET"
            )
        self.device = f"{platform.machine()} {self.instruction_set}"

    def encode(self, values: Values, format: RowFormat, importance: Importance = None) -> Encoded:
        rows, columns = values.shape
        blocks = np.empty((rows, format.bytes_of((columns,))), np.uint8)
        losses = np.empty(rows, np.float32)
        weights, scale = kernel_importance(importance, format, columns)
        _native.encode(
            self.instruction_set,
            format.kernel,
            format.block_size,
            format.block_bytes,
            format.lattice,
            values,
            dtype_of(values),
            *weights,
            blocks,
            losses,
        )
        return Encoded(blocks, losses * np.float64(scale))

    def losses(
        self, values: Values, formats: Sequence[RowFormat], importance: Importance = None
    ) -> NDArray[np.float64]:
        return np.array([self.encode(values, format, importance).losses for format in formats])

    def decode(self, blocks: Blocks, format: RowFormat) -> Floats:
        values = np.empty((len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), np.float32)
        _native.decode(self.instruction_set, format.kernel, format.lattice, blocks, values)
        return values

    def encode_runs(self, runs: Floats, levels: Floats, format: RunCode) -> Blocks:
        stored = np.empty((len(runs), format.run_bytes), np.uint8)
        _native.encode_runs(self.instruction_set, levels, format.trellis, runs, stored)
        return stored

    def decode_runs(self, stored: Blocks, levels: Floats, format: RunCode) -> Floats:
        runs = np.empty((len(stored), RUN), np.float32)
        _native.decode_runs(self.instruction_set, levels, format.trellis, stored, runs)
        return runs

    def feed_back_runs(
        self, columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: RunCode
    ) -> Blocks:
        stored = np.empty((columns.size // RUN, format.run_bytes), np.uint8)
        _native.feed_back_runs(self.instruction_set, levels, format.trellis, columns, scales, panels, stored)
        return stored

    def piece_errors(self, pieces: Floats, scales: Floats, levels: Floats) -> Floats:
        errors = np.empty(len(pieces), np.float32)
        _native.piece_errors(self.instruction_set, levels, pieces, scales, errors)
        return errors

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        out = np.empty(blocks.shape, np.float32)
        _native.apply_gates(
            self.instruction_set, gates.qubits, gates.turns(), gates.entangled, gates.inverse, blocks, out
        )
        return out

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        return sampled(self.apply_gates(blocks, gates), shots, seed)

    def multiply(self, activations: Floats, weights: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return activations @ weights

    def multiply_packed(self, activations: Floats, blocks: Blocks, format: RowFormat) -> Floats:
        product = np.empty((len(activations), len(blocks)), np.float32)
        _native.multiply(self.instruction_set, format.kernel, activations, blocks, product)
        return product


def open_backend(settings: Settings) -> CpuBackend:
    return CpuBackend()
