"""The cuda back end: cuts work into windows and hands them to a device's lanes."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ...formats import FORMATS
from ...formats.codebook import CodebookFormat
from ...formats.forms.transforms import sampled
from ...formats.hessian import Floats, Importance
from ...formats.kernels import RUN, Blocks, Encoded, Gates
from ...formats.protocol import RowFormat
from ...runtime.errors import InputError
from ...sources.scan import windows
from ...sources.tensor import Values
from ..probe import check_bytes
from ..protocol import Settings, kernel_importance
from . import device, feedback, gemm
from .encoding import Encoder, Job
from .sources import GEMM_TILE


class CudaBackend:
    name = "cuda"

    def __init__(self, index: int = 0) -> None:
        self.gpu = device.Device(index)
        self.device, self._encoder = self.gpu.name, Encoder(self.gpu)

    def encode(self, values: Values, format: RowFormat, importance: Importance = None) -> Encoded:
        blocks = np.empty((len(values), format.bytes_of(values.shape[1:])), np.uint8)
        return Encoded(blocks, self._encode(values, format, importance, blocks))

    def losses(self, values: Values, format: RowFormat, importance: Importance = None) -> NDArray[np.float64]:
        return self._encode(values, format, importance, None)

    def _encode(
        self, values: Values, format: RowFormat, importance: Importance, blocks: Blocks | None
    ) -> NDArray[np.float64]:
        rows, columns = values.shape
        format.check("values", columns)
        (weights, scale), losses = kernel_importance(importance, format, columns), np.zeros(rows)
        # A row of floats takes 32 partial sums however short it is.
        for window in windows(rows if columns else 0, max(device.WINDOW // max(columns, 32), 1)):
            band = slice(window.start, window.stop)
            if weights.order is not None:
                with self.gpu.lane() as lane:
                    out = None if blocks is None else blocks[band]
                    losses[band] = feedback.encode_rows(lane, values[band], format, weights, out)
                continue
            for run in windows(columns, device.WINDOW):
                job = Job(
                    values[band, run.start : run.stop],
                    None if weights.by_column is None else weights.by_column[run.start : run.stop],
                    None
                    if blocks is None
                    else blocks[band, format.bytes_of((run.start,)) : format.bytes_of((run.stop,))],
                )
                losses[band] += self._encoder.run(job, format)
        return losses * scale

    def decode(self, blocks: Blocks, format: RowFormat) -> Floats:
        values = np.empty((len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), np.float32)
        stored, flat = blocks.reshape(-1), values.reshape(-1)
        with self.gpu.lane() as lane:
            for run in windows(len(flat), device.WINDOW):
                own = stored[format.bytes_of((run.start,)) : format.bytes_of((run.stop,))]
                sent = lane.send("inputs", [format.lattice, own])
                (target,) = lane.reserve("results", [4 * len(run)])
                lane.launch("encode.decode", format, -(-len(run) // 16), *sent, len(run), target)
                flat[run.start : run.stop] = lane.fetch("results")[0].view(np.float32)
        return values

    def encode_runs(self, runs: Floats, levels: Floats, code: CodebookFormat) -> Blocks:
        stored = np.empty((len(runs), code.run_bytes), np.uint8)
        self._by_rows("runs.encode", runs, stored, levels, len(levels), code.run_bytes, code.trellis)
        return stored

    def decode_runs(self, stored: Blocks, levels: Floats, code: CodebookFormat) -> Floats:
        runs = np.empty((len(stored), RUN), np.float32)
        self._by_rows("runs.decode", stored, runs, levels, len(levels), code.run_bytes, code.trellis)
        return runs

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        out = np.empty(blocks.shape, np.float32)
        self._by_rows("runs.apply_gates", blocks, out, gates.turns(), gates.qubits, gates.entangled, gates.inverse)
        return out

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        return sampled(self.apply_gates(blocks, gates), shots, seed)

    def _by_rows(self, kernel: str, rows: Values, results: Values, table: Floats, *settings: int) -> None:
        """A thread for each row. An empty table is a null pointer."""
        with self.gpu.lane() as lane:
            for window in windows(len(rows), max(device.WINDOW // max(rows.shape[1], results.shape[1]), 1)):
                band = slice(window.start, window.stop)
                source, sent = lane.send("inputs", [rows[band], table])
                (target,) = lane.reserve("results", [results[band].nbytes])
                arguments = source, len(window), sent if table.size else 0, *map(int, settings), target
                lane.launch(kernel, None, len(window), *arguments)
                results[band] = lane.fetch("results")[0].view(results.dtype).reshape(len(window), -1)

    def multiply(self, activations: Floats, weights: Floats) -> Floats:
        return gemm.multiply(self.gpu, activations, weights.T, None)

    def multiply_packed(self, activations: Floats, blocks: Blocks, format: RowFormat) -> Floats:
        if (k := activations.shape[1]) % GEMM_TILE:
            raise InputError(
                f"a packed GEMM on cuda needs K to be a multiple of {GEMM_TILE}, not {k}; run `lower` again"
            )
        return gemm.multiply(self.gpu, activations, blocks, format)


@cache
def _checked(index: int) -> CudaBackend:
    backend = CudaBackend(index)
    check_bytes(backend, [FORMATS["Q4_K"]], "unset NVCC_APPEND_FLAGS and NVCC_PREPEND_FLAGS, or use --backend cpu")
    return backend


def open_backend(settings: Settings) -> CudaBackend:
    return _checked(settings.device or 0)
