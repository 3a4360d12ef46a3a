"""Encodes and decodes one array in a codebook format: its table, its scales, then its runs."""

import numpy as np

from ...runtime.sizes import rounded
from .. import dense
from ..arrays import Doubles, Floats
from ..hessian import Factor
from ..kernels import PIECE, RUN, STRIP, Blocks
from ..protocol import Kernels, RowReader, Shape, blockwise, in_rows, matrix_of, reader_of
from .codebook import Codebook
from .levels import e4m3, fitted_levels, gaussian_error, integer_levels, trellis_levels
from .scales import HALF_STEP, ScaleLayout, Steps, pack_scales, power_above, rounded_up, scales_of, unpack_scales

_SHRINKS = (1, 2, 3, 4, 6, 8, 11, 15, 20)
"""Steps of scale to try below the one that clips nothing."""
_LEAST_DEVIATION = 1e-37


def encode(values: Floats, format: Codebook, by_columns: bool, factor: Factor | None, kernels: Kernels) -> Blocks:
    layout = format.layout(values.shape)
    matrix = matrix_of(values.shape)
    values = values.reshape(layout.shape)
    if format.trellis:
        levels = trellis_levels(format.level_count)
        growth = factor.growth if factor else 0
        deviations = _deviations(values, layout, 1 + growth * gaussian_error(len(levels)))
        top, steps = rounded_up(np.maximum(deviations, _LEAST_DEVIATION).astype(np.float32))
        # The trellis has no level at zero, so values far under its least scale would come back as noise of that size.
        vanishes = float(np.square(deviations, dtype=np.float64).mean()) < _LEAST_DEVIATION**2
    else:
        vanishes = False
        levels, top, steps = _search(values, format, layout, kernels)
    scales = layout.spread(scales_of(top, steps))

    if factor:
        columns = _turned(values.reshape(matrix))
        spread = np.broadcast_to(scales, layout.shape).reshape(matrix)
        stored = kernels.feed_back_runs(columns, _turned(spread, 1), factor.panels, levels, format)
    elif by_columns:
        stored = kernels.encode_runs(in_rows(_turned((values / scales).reshape(matrix)), RUN), levels, format)
    else:
        spread = np.broadcast_to(scales, layout.shape)
        windows = dense.cached_rows(matrix, RUN, kernels.batch_values) if layout.shape == matrix else [slice(None)]
        scaled = (in_rows(values[rows] / spread[rows], RUN) for rows in windows)
        stored = np.concatenate([kernels.encode_runs(runs, levels, format) for runs in scaled])
    table = levels.astype("<f2" if format.trellis else "<f4").view(np.uint8)[: format.table_bytes]
    head = np.concatenate([table, pack_scales(0 if vanishes else top, steps)])
    runs = e4m3()[1][stored] if format.family == "FP" else stored
    return np.concatenate([head, np.zeros(-len(head) % 4, np.uint8), runs.reshape(-1)])


def contents(data: Blocks, format: Codebook, by_columns: bool, shape: Shape) -> tuple[Floats, Floats, Blocks]:
    """Its levels, its scales, and a row of bytes for each run."""
    if format.table_bytes:
        levels = data[: format.table_bytes].view("<f2" if format.trellis else "<f4").astype(np.float32)
    else:
        levels = e4m3()[0] if format.family == "FP" else integer_levels(format.level_count)
    stored = data[len(data) - format.runs(shape, by_columns) * format.run_bytes :].reshape(-1, format.run_bytes)
    return levels, unpack_scales(data[format.table_bytes :], format.layout(shape).count), stored


def row_reader(data: Blocks, format: Codebook, by_columns: bool, shape: Shape, kernels: Kernels) -> RowReader:
    layout = format.layout(shape)
    rows, columns = matrix_of(shape)
    levels, scales, stored = contents(data, format, by_columns, shape)

    def decode(runs: slice) -> Floats:
        return kernels.decode_runs(stored[runs], levels, format)

    read = blockwise(decode, RUN, shape)
    if by_columns:
        turned = blockwise(decode, RUN, (columns, rounded(rows, RUN // STRIP)))(slice(0, columns))
        unscaled = np.empty((rows, columns), np.float32)
        dense.transpose_into(turned[:, :rows], unscaled)
        read = reader_of(unscaled)
    if layout.shape != (rows, columns) or layout.block[0] > 1:
        return reader_of((read(slice(0, rows)).reshape(layout.shape) * layout.spread(scales)).reshape(shape))
    by_row = scales.reshape(rows, -1)

    def scaled(window: slice) -> Floats:
        values = read(window)
        return np.multiply(values, ScaleLayout(values.shape, layout.block).spread(by_row[window]), out=values)

    return scaled


def _deviations(values: Floats, layout: ScaleLayout, growth: float) -> Floats:
    blocks = layout.blocks(values, 0)
    unit = 1.0
    energies = dense.row_squares(blocks)
    if energies.max() < 1e-24:  # The squares are running out of exponent.
        unit = 2.0**-70
        energies = dense.row_squares(blocks / np.float32(unit))
    return np.asarray(np.sqrt(energies / layout.sizes() * growth) * (unit * HALF_STEP))


def _turned(matrix: Floats, padding: float = 0) -> Floats:
    """Its transpose, padded so that a strip of columns is whole runs."""
    turned = np.empty((matrix.shape[1], rounded(len(matrix), RUN // STRIP)), np.float32)
    dense.transpose_into(np.ascontiguousarray(matrix), turned[:, : len(matrix)])
    turned[:, len(matrix) :] = padding
    return turned


def _search(values: Floats, format: Codebook, layout: ScaleLayout, kernels: Kernels) -> tuple[Floats, float, Steps]:
    """Levels, and for each block the scale that errs least."""
    blocks = layout.blocks(values, np.nan, PIECE)
    by_place = dense.contiguous(blocks.T) if len(blocks) > blocks.shape[1] else blocks.T
    lowest = np.fmin.reduce(by_place)
    highest = np.fmax.reduce(by_place)
    if format.family == "CB":
        peaks = np.maximum(highest, -lowest)
        # A lone scale is a power of two, so that a few distinct values are kept exactly.
        top, steps = rounded_up(peaks) if peaks.size > 1 else (power_above(peaks.item()), np.zeros_like(peaks, "u1"))
        scales = np.broadcast_to(layout.spread(scales_of(top, steps)), layout.shape)
        levels = fitted_levels(values / scales, np.square(scales / np.float32(top)), format.level_count)
    else:
        levels = e4m3()[0][e4m3()[1]] if format.family == "FP" else integer_levels(format.level_count)
        top, steps = rounded_up(np.maximum(highest / levels[-1], lowest / levels[0]))

    def errors(steps: Steps) -> Doubles:
        piece_scales = scales_of(top, steps).repeat(blocks.shape[1] // PIECE)
        by_piece = kernels.piece_errors(blocks.reshape(-1, PIECE), piece_scales, levels)
        return np.asarray(by_piece.reshape(len(blocks), -1).sum(1, np.float64))

    best = steps
    least = errors(steps)
    for shrink in _SHRINKS:
        smaller = np.minimum(steps, 255 - shrink) + np.uint8(shrink)
        tried = errors(smaller)
        before = least
        best = np.where(tried < least, smaller, best)
        least = np.minimum(tried, least)
        if least.sum() >= 0.995 * before.sum():
            break
    return levels, top, best
