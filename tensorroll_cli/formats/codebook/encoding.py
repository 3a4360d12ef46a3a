"""Encodes and decodes one array in a codebook format: its table, its scales, then its runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.sizes import rounded
from ..hessian import Factor, Floats
from ..kernels import RUN, STRIP, Blocks, Kernels
from ..protocol import Shape, in_rows, matrix_of
from .levels import e4m3, fitted_levels, gaussian_error, integer_levels, trellis_levels
from .scales import HALF_STEP, ScaleLayout, Steps, pack_scales, power_above, rounded_up, scales_of, unpack_scales

if TYPE_CHECKING:
    from . import CodebookFormat

_SHRINKS = (1, 2, 3, 4, 6, 8, 11, 15, 20)
"""Steps of scale to try below the one that clips nothing."""
_SPAN = 16 * STRIP


def encode(values: Floats, format: CodebookFormat, by_columns: bool, factor: Factor | None, kernels: Kernels) -> Blocks:
    layout, matrix = format.layout(values.shape), matrix_of(values.shape)
    values = values.reshape(layout.shape)
    if format.trellis:
        levels, growth = trellis_levels(format.level_count), factor.growth if factor else 0
        top, steps = rounded_up(_deviations(values, layout, 1 + growth * gaussian_error(len(levels))))
    else:
        levels, top, steps = _search(values, format, layout, kernels)
    scales = layout.spread(scales_of(top, steps))

    if factor:
        spread = np.broadcast_to(scales, layout.shape).reshape(matrix)
        stored = _fed_back(_turned(values.reshape(matrix)), _turned(spread, 1), factor.panels, levels, format, kernels)
    else:
        scaled = (values / scales).reshape(matrix)
        stored = kernels.encode_runs(in_rows(_turned(scaled) if by_columns else scaled, RUN), levels, format)
    table = levels.astype("<f2" if format.trellis else "<f4").view(np.uint8)[: format.table_bytes]
    head = np.concatenate([table, pack_scales(top, steps)])
    runs = e4m3()[1][stored] if format.family == "FP" else stored
    return np.concatenate([head, np.zeros(-len(head) % 4, np.uint8), runs.reshape(-1)])


def decode(data: Blocks, format: CodebookFormat, by_columns: bool, shape: Shape, kernels: Kernels) -> Floats:
    layout, (rows, columns) = format.layout(shape), matrix_of(shape)
    if format.table_bytes:
        levels = data[: format.table_bytes].view("<f2" if format.trellis else "<f4").astype(np.float32)
    else:
        levels = e4m3()[0] if format.family == "FP" else integer_levels(format.level_count)
    stored = data[len(data) - format.runs(shape, by_columns) * format.run_bytes :].reshape(-1, format.run_bytes)
    flat = kernels.decode_runs(stored, levels, format).reshape(-1)
    if by_columns:
        flat = flat[: columns * rounded(rows, RUN // STRIP)].reshape(columns, -1)[:, :rows].T.reshape(-1)
    values = flat[: rows * columns].reshape(layout.shape)
    values *= layout.spread(unpack_scales(data[format.table_bytes :], layout.count))
    return values.reshape(shape)


def _deviations(values: Floats, layout: ScaleLayout, growth: float) -> Floats:
    """Never zero, since the trellis has no such level."""
    unit, energies = 1.0, layout.reduce(np.add, np.square(values))
    if energies.max() < 1e-24:  # The squares are running out of exponent.
        unit = 2.0**-70
        energies = layout.reduce(np.add, np.square(values / np.float32(unit)))
    return np.maximum(np.sqrt(energies / layout.sizes() * np.float32(growth)) * np.float32(unit * HALF_STEP), 1e-37)


def _turned(matrix: Floats, padding: float = 0) -> Floats:
    turned = np.full((matrix.shape[1], rounded(len(matrix), RUN // STRIP)), padding, np.float32)
    turned[:, : len(matrix)] = matrix.T
    return turned


def _round_trip(scaled: Floats, levels: Floats, format: CodebookFormat, kernels: Kernels) -> tuple[Blocks, Floats]:
    stored = kernels.encode_runs(in_rows(scaled, RUN), levels, format)
    every = np.pad(levels, (0, format.level_count - len(levels))) if format.family == "FP" else levels
    return stored, kernels.decode_runs(stored, every, format).reshape(-1)[: scaled.size].reshape(scaled.shape)


def _search(
    values: Floats, format: CodebookFormat, layout: ScaleLayout, kernels: Kernels
) -> tuple[Floats, float, Steps]:
    """Levels, and for each block the scale that errs least."""
    if format.family == "CB":
        peaks = layout.reduce(np.maximum, np.abs(values))
        # A lone scale is a power of two, so that a few distinct values are kept exactly.
        top, steps = rounded_up(peaks) if peaks.size > 1 else (power_above(peaks.item()), np.zeros_like(peaks, "u1"))
        scales = np.broadcast_to(layout.spread(scales_of(top, steps)), layout.shape)
        levels = fitted_levels(values / scales, np.square(scales / np.float32(top)), format.level_count)
    else:
        levels = e4m3()[0][e4m3()[1]] if format.family == "FP" else integer_levels(format.level_count)
        top, steps = rounded_up(layout.reduce(np.maximum, np.maximum(values / levels[-1], values / levels[0])))

    def errors(steps: Steps) -> Floats:
        scales = layout.spread(scales_of(top, steps))
        return layout.reduce(
            np.add, np.square(values - _round_trip(values / scales, levels, format, kernels)[1] * scales)
        )

    best, least = steps, errors(steps)
    for shrink in _SHRINKS:
        found = errors(smaller := np.minimum(steps, 255 - shrink) + np.uint8(shrink))
        before, best, least = least, np.where(found < least, smaller, best), np.minimum(found, least)
        if math.fsum(least.sum(-1).flat) >= 0.995 * math.fsum(before.sum(-1).flat):
            break
    return levels, top, best


def _fed_back(
    columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: CodebookFormat, kernels: Kernels
) -> Blocks:
    """Takes a row for each column. A run spans rows, so the step of kernels/feedback.h, within a row, cannot round it.

    Errors reach far strips a span at a time, through BLAS, which is faster at that than the native carry.
    """
    errors, stored = np.empty_like(columns), []
    for first in range(0, len(columns), _SPAN):
        own = panels[first // STRIP : (first + _SPAN) // STRIP].swapaxes(1, 2)  # [strips, STRIP, columns]
        span = columns[first : first + _SPAN] + own[..., :first].reshape(len(own) * STRIP, first) @ errors[:first]
        for at, carry in zip(range(first, first + len(span), STRIP), own, strict=True):
            strip = slice(at, at + STRIP)
            wanted = span[at - first : at - first + STRIP] + carry[:, first:at] @ errors[first:at]
            runs, found = _round_trip(wanted / scales[strip], levels, format, kernels)
            errors[strip] = columns[strip] - found * scales[strip]
            stored.append(runs)
    return np.concatenate(stored)
