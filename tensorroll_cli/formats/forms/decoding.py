"""From a form's bytes to its values, a window of rows at a time wherever the form allows it."""

import math

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ...runtime.sizes import rounded
from .. import dense, format_named
from ..arrays import Floats
from ..kernels import Blocks
from ..protocol import Kernels, RowReader, Shape, matrix_of, reader_of
from . import Balanced, Circuit, Haar, Leaf, Product, Routed, Sparse, Split, StorageForm, Sum, transforms

Part = tuple[StorageForm, Shape, Blocks]


def sections(form: StorageForm, shape: Shape, data: Blocks) -> tuple[Blocks, list[Part]]:
    """Its own bytes, and its parts."""
    head_bytes = form.own_bytes(shape)
    end = head_bytes
    parts = []
    for part, inner in form.inside(shape):
        start = rounded(end, 4)
        end = start + part.bytes_of(inner)
        parts.append((part, inner, data[start:end]))
    return data[:head_bytes], parts


def windows_for(kernels: Kernels, matrix: Shape) -> list[slice]:
    return dense.cached_rows(matrix, batch_values=kernels.batch_values)


def decoded(form: StorageForm, shape: Shape, data: Blocks, kernels: Kernels) -> Floats:
    read = row_reader(form, shape, data, kernels)
    windows = windows_for(kernels, matrix_of(shape))
    if len(windows) == 1:
        return read(windows[0]).reshape(shape)
    values = np.empty(matrix_of(shape), np.float32)
    for rows in windows:
        values[rows] = read(rows)
    return values.reshape(shape)


def row_reader(form: StorageForm, shape: Shape, data: Blocks, kernels: Kernels) -> RowReader:
    if isinstance(form, Leaf):
        return format_named(form.format).row_reader(kernels, data, shape, bool(form.by_columns))
    head, parts = sections(form, shape, data)
    matrix = matrix_of(shape)

    def readers() -> list[RowReader]:
        return [row_reader(*part, kernels) for part in parts]

    def wholes() -> list[Floats]:
        return [decoded(*part, kernels) for part in parts]

    match form:
        case Balanced():
            scaled = _scaled(readers()[0], transforms.column_scales(form, head, parts[0][1][1]))
            return reader_of(_transposed(scaled, parts[0][1], kernels)) if form.transposed else scaled
        case Circuit() | Haar() if parts[0][1] == matrix:
            (read,) = readers()
            return lambda rows: transforms.rotated(form, read(rows), kernels, inverse=True)
        case Circuit() | Haar():
            padded = transforms.rotated(form, wholes()[0], kernels, inverse=True)
            return reader_of(padded.reshape(-1)[: math.prod(shape)].reshape(matrix))
        case Routed():
            return _routed(readers(), transforms.routes(form, head), matrix[1])
        case Product():
            left, right = wholes()
            return lambda rows: dense.product(np.ascontiguousarray(left[:, rows].T), right)
        case Sparse():
            kept = wholes()[0] if form.keep else np.empty(0, np.float32)
            return _scattered(kept, sparse_positions(form, head, shape), matrix[1])
        case Sum():
            return _summed(*readers())
        case Split():
            return reader_of(np.concatenate(wholes(), form.axis))
    raise InputError(f"a {form.form} form holds no values to compute with")


def _summed(first: RowReader, second: RowReader) -> RowReader:
    def read(rows: slice) -> Floats:
        first_stage = first(rows)
        values = second(rows)
        return np.add(first_stage, values, out=values)

    return read


def _scaled(unscaled: RowReader, scales: Floats) -> RowReader:
    def read(rows: slice) -> Floats:
        values = unscaled(rows)
        return np.multiply(values, scales, out=values)

    return read


def _transposed(read: RowReader, shape: Shape, kernels: Kernels) -> Floats:
    values = np.empty(shape[::-1], np.float32)
    for rows in windows_for(kernels, shape):
        dense.transpose_into(read(rows), values[:, rows])
    return values


def _routed(readers: list[RowReader], routes: list[NDArray[np.intp]], columns: int) -> RowReader:
    def read(rows: slice) -> Floats:
        values = np.empty((rows.stop - rows.start, columns), np.float32)
        for read_group, route in zip(readers, routes, strict=True):
            first, end = route.searchsorted((rows.start, rows.stop)).tolist()
            if first < end:
                values[route[first:end] - rows.start] = read_group(slice(first, end))
        return values

    return read


def _scattered(kept: Floats, positions: NDArray[np.intp], columns: int) -> RowReader:
    order = np.argsort(positions, kind="stable")
    kept, positions = kept[order], positions[order]

    def read(rows: slice) -> Floats:
        values = np.zeros((rows.stop - rows.start) * columns, np.float32)
        within = slice(*positions.searchsorted((rows.start * columns, rows.stop * columns)))
        values[positions[within] - rows.start * columns] = kept[within]
        return values.reshape(-1, columns)

    return read


def sparse_positions(form: Sparse, head: Blocks, shape: Shape) -> NDArray[np.intp]:
    size = math.prod(shape)
    if form.listed(shape):
        positions = head.view("<u4")
    else:
        positions = np.flatnonzero(np.unpackbits(head, count=size, bitorder="little"))
    if len(positions) != form.keep or positions.max(initial=0) >= size:
        raise InputError("the positions of a sparse form do not fit it")
    return positions.astype(np.intp)
