"""The cuda back end: cuts work into windows and hands them to a device's lanes."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product

import numpy as np

from ...formats import FORMATS
from ...formats.arrays import Doubles, Floats
from ...formats.forms.transforms import sampled
from ...formats.hessian import Importance
from ...formats.kernels import RUN, Blocks, Encoded, Gates, RunCode
from ...formats.protocol import RowFormat
from ...runtime.errors import InputError
from ...sources.scan import windows
from ...sources.tensor import Values
from ..probe import check_bytes
from ..protocol import Settings, kernel_importance
from . import device, feedback, gemm
from .encoding import Encoder, Job, Results
from .lane import Lane
from .runs import by_rows, feed_back, sent_code
from .sources import GEMM_TILE


class CudaBackend:
    name = "cuda"

    def __init__(self, index: int = 0) -> None:
        self.gpu = device.Device(index)
        self.device = self.gpu.name
        self._encoder = Encoder(self.gpu)

    @property
    def batch_values(self) -> int:
        return self.gpu.window

    def encode(self, values: Values, format: RowFormat, importance: Importance = None) -> Encoded:
        blocks = np.empty((len(values), format.bytes_of(values.shape[1:])), np.uint8)
        return Encoded(blocks, self._encode(values, [format], importance, blocks)[0])

    def losses(self, values: Values, formats: Sequence[RowFormat], importance: Importance = None) -> Doubles:
        return self._encode(values, formats, importance, None)

    def _encode(
        self, values: Values, formats: Sequence[RowFormat], importance: Importance, blocks: Blocks | None
    ) -> Doubles:
        """`blocks` are those of a single format."""
        rows, columns = values.shape
        window = self.gpu.window
        for format in formats:
            format.check("values", columns)
        weighed = [kernel_importance(importance, format, columns) for format in formats]
        ordered = [number for number, (weights, _) in enumerate(weighed) if weights.order is not None]
        plain = [number for number in range(len(formats)) if number not in ordered]
        losses = np.zeros((len(formats), rows))

        def store(numbers: list[int], band: slice, run: range, results: Results) -> None:
            for number, (made, row_losses) in zip(numbers, results, strict=True):
                losses[number, band] += row_losses
                if blocks is not None:
                    start, stop = (formats[number].bytes_of((column,)) for column in (run.start, run.stop))
                    blocks[band, start:stop] = made.reshape(len(row_losses), -1)

        # A row of floats takes 32 partial sums however short it is.
        each = max(window // max(columns, 32) // max(len(ordered), 1), 1)
        bands = [slice(band.start, band.stop) for band in windows(rows if columns else 0, each)]
        if fed_back := [(formats[number], weighed[number][0]) for number in ordered]:
            with self.gpu.lane() as lane:  # The one lane, as it keeps the factor.
                for band in bands:
                    results = feedback.encode_rows(self.gpu, lane, values[band], fed_back, blocks is not None)
                    store(ordered, band, range(columns), results)
        for band, run in product(bands, windows(columns, window // RUN * RUN) if plain else ()):
            by_column = weighed[plain[0]][0].by_column
            span = slice(run.start, run.stop)
            job = Job(values[band, span], None if by_column is None else by_column[span], blocks is not None)
            store(plain, band, run, self._encoder.run(job, tuple(formats[number] for number in plain)))
        losses *= np.array([scale for _, scale in weighed])[:, None]
        return losses

    def decode(self, blocks: Blocks, format: RowFormat) -> Floats:
        values = np.empty((len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), np.float32)
        stored = blocks.reshape(-1)
        flat = values.reshape(-1)
        with self.gpu.lane() as lane:
            for run in windows(len(flat), self.gpu.window // RUN * RUN):
                run_bytes = stored[format.bytes_of((run.start,)) : format.bytes_of((run.stop,))]
                sent = lane.send("inputs", [format.lattice, run_bytes])
                (target,) = lane.reserve("results", [4 * len(run)])
                lane.launch("encode.decode", format, -(-len(run) // 16), *sent, len(run), target)
                flat[run.start : run.stop] = lane.fetch("results")[0].view(np.float32)
        return values

    def encode_runs(self, runs: Floats, levels: Floats, format: RunCode) -> Blocks:
        stored = np.empty((len(runs), format.run_bytes), np.uint8)
        by_rows(self.gpu, "runs.encode", runs, stored, partial(sent_code, levels=levels, format=format))
        return stored

    def decode_runs(self, stored: Blocks, levels: Floats, format: RunCode) -> Floats:
        values = np.empty((len(stored), RUN), np.float32)
        by_rows(self.gpu, "runs.decode", stored, values, partial(sent_code, levels=levels, format=format))
        return values

    def feed_back_runs(
        self, columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: RunCode
    ) -> Blocks:
        return feed_back(self.gpu, columns, scales, panels, levels, format)

    def piece_errors(self, pieces: Floats, scales: Floats, levels: Floats) -> Floats:
        rows = np.column_stack([pieces, scales])
        errors = np.empty((len(pieces), 1), np.float32)
        by_rows(self.gpu, "runs.piece_errors", rows, errors, partial(sent_code, levels=levels, format=None))
        return errors[:, 0]

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        def settings(lane: Lane) -> list[int]:
            turns = lane.send("levels", [gates.turns()])[0] if gates.angles else 0
            return [turns, gates.qubits, int(gates.entangled), int(gates.inverse)]

        out = np.empty(blocks.shape, np.float32)
        by_rows(self.gpu, "runs.apply_gates", blocks, out, settings)
        return out

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        return sampled(self.apply_gates(blocks, gates), shots, seed)

    def multiply(self, activations: Floats, weights: Floats) -> Floats:
        return gemm.multiply(self.gpu, activations, weights.T, None)

    def multiply_packed(self, activations: Floats, blocks: Blocks, format: RowFormat) -> Floats:
        k = activations.shape[1]
        if k % GEMM_TILE:
            raise InputError(
                f"a packed GEMM on cuda needs K to be a multiple of {GEMM_TILE}, not {k}; run `lower` again"
            )
        return gemm.multiply(self.gpu, activations, blocks, format)


@cache
def _checked(index: int) -> CudaBackend:
    backend = CudaBackend(index)
    check_bytes(backend, [FORMATS["Q4_K"]], "check the card and its driver, or use --backend cpu")
    return backend


def open_backend(settings: Settings) -> CudaBackend:
    return _checked(settings.device or 0)
