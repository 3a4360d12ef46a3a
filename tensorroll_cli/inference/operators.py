"""From a form's bytes to a native operator, which multiplies by its values without decoding them all."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from .._native import Operator
from ..backends.cpu import CpuBackend
from ..formats import format_named
from ..formats.arrays import Floats
from ..formats.codebook import CodebookFormat
from ..formats.codebook.encoding import contents
from ..formats.forms import Balanced, Circuit, Haar, Leaf, Product, Routed, Sparse, Split, StorageForm, Sum, every_form
from ..formats.forms.decoding import Part, decoded, sections, sparse_positions
from ..formats.forms.seeded import haar_matrix
from ..formats.forms.transforms import block_size, column_scales, gates_of, routes
from ..formats.kernels import RUN, STRIP, Blocks
from ..formats.protocol import Shape, matrix_of
from ..runtime.sizes import rounded
from ..sources.tensor import as_matrix
from ..sources.windows import Slices, halves, spans_of

Cutter = Callable[[slice, slice], Operator]
"""Gives the operator of some rows and columns of a matrix, such as one expert of a stack. Neither slice is empty."""
Places = NDArray[np.intp]

_SPARSE_DENSITY = 1 / 8
"""Above this, a list of entries is slower than a dense matrix, and not much smaller."""
_NO_FLOATS = np.empty(0, np.float32)


def has_kernel(form: StorageForm) -> bool:
    """Whether an operator would be smaller than its values."""
    return any(isinstance(inner, Product | Sparse) or _trellis_of(inner) for inner in every_form(form))


def _trellis_of(form: StorageForm) -> CodebookFormat | None:
    format = format_named(form.format) if isinstance(form, Leaf) else None
    if isinstance(format, CodebookFormat) and format.trellis and format.scales in ("channel", "tensor"):
        return format
    return None


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _widened(span: slice, multiple: int) -> slice:
    return slice(span.start - span.start % multiple, rounded(span.stop, multiple))


def _transposed(cut: Cutter) -> Cutter:
    return lambda rows, columns: cut(columns, rows).transposed()


class OperatorBuilder:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self._instruction_set = backend.instruction_set
        self._exact = os.environ.get("TENSORROLL_EXACT_PRODUCTS") == "1"

    def of_boxes(self, shape: Shape, boxes: Sequence[tuple[Slices | None, Part]]) -> Cutter:
        """For parts that tile an array. Its matrix has every axis but the last as rows."""
        row_numbers = np.arange(as_matrix(shape)[0]).reshape(shape[:-1])
        placed = []
        for slices, part in boxes:
            *leading, last = spans_of(slices, shape)
            rows = row_numbers[tuple(leading)].reshape(-1)
            placed.append((self._of_last_axis(*part), rows, np.arange(last.start, last.stop)))
        return self._assembled(placed)

    def _of_last_axis(self, form: StorageForm, shape: Shape, data: Blocks) -> Cutter:
        if matrix_of(shape) == as_matrix(shape):
            return self._of_form(form, shape, data)
        return self._decoded((form, shape, data), as_matrix(shape))

    def _of_form(self, form: StorageForm, shape: Shape, data: Blocks) -> Cutter:
        """The shape's rows lie along its last axis."""
        matrix = as_matrix(shape)
        head, parts = sections(form, shape, data)
        unpacked = self._decoded((form, shape, data), matrix)
        if not has_kernel(form):
            return unpacked
        match form:
            case Leaf() if format := _trellis_of(form):
                return self._trellis(format, bool(form.by_columns), shape, data, unpacked)
            case Balanced():
                scales = column_scales(form, head, parts[0][1][1])
                scaled = self._scaled(self._of_form(*parts[0]), scales)
                return _transposed(scaled) if form.transposed else scaled
            case Circuit() | Haar() if parts[0][1] == matrix:
                return self._rotated(form, self._of_form(*parts[0]))
            case Routed():
                groups = zip(parts, routes(form, head), strict=True)
                return self._assembled([(self._of_form(*part), rows, np.arange(matrix[1])) for part, rows in groups])
            case Product():
                left, right = (self._of_form(*part) for part in parts)
                ranks = slice(0, form.rank)
                return lambda rows, columns: left(ranks, rows).transposed() @ right(ranks, columns)
            case Sparse() if form.keep <= _SPARSE_DENSITY * math.prod(shape):
                kept = decoded(*parts[0], self._backend) if form.keep else _NO_FLOATS
                return self._scattered(kept, sparse_positions(form, head, shape), matrix[1])
            case Sum():
                first, second = (self._of_form(*part) for part in parts)
                return lambda rows, columns: first(rows, columns) + second(rows, columns)
            case Split():
                return self.of_boxes(shape, list(zip(halves(None, shape, form.axis), parts, strict=True)))
        return unpacked

    def _decoded(self, part: Part, matrix: tuple[int, int]) -> Cutter:
        values = cache(lambda: decoded(*part, self._backend).reshape(matrix))
        return lambda rows, columns: self.of_values(values()[rows, columns])

    def of_values(self, values: Floats) -> Operator:
        rows, columns = values.shape
        if rows < columns:  # Lanes lie across rows, so few rows would leave most of them idle.
            return self.of_values(values.T).transposed()
        # So that few rows make whole runs, and the last band needs little padding.
        stride = min(1 << (columns - 1).bit_length(), rounded(columns, RUN // STRIP))
        runs = np.zeros(rounded(rows * stride, RUN), np.float32)
        runs[: rows * stride].reshape(rows, stride)[:, :columns] = values
        stored = runs.reshape(-1, RUN).view(np.uint8)
        return Operator.from_runs(self._instruction_set, _NO_FLOATS, stored, rows, columns, stride, True)

    def _trellis(
        self, format: CodebookFormat, by_columns: bool, shape: Shape, data: Blocks, unpacked: Cutter
    ) -> Cutter:
        levels, scales, runs = contents(data, format, by_columns, shape)
        height, width = as_matrix(shape)
        length = height if by_columns else width
        stride = rounded(height, RUN // STRIP) if by_columns else width

        def of_lines(lines: slice, span: slice) -> Operator:
            """A line is a row, or with `by_columns` a column. Only whole runs can be taken."""
            taken_lines = slice(_widened(lines, RUN // math.gcd(stride, RUN)).start, lines.stop)
            stored = runs[taken_lines.start * stride // RUN : -(-lines.stop * stride // RUN)]
            taken_span = slice(0, stride)
            if stride % RUN == 0:
                taken_span = _widened(span, RUN)
                by_line = stored.reshape(_length(lines), -1, format.run_bytes)
                stored = by_line[:, taken_span.start // RUN : taken_span.stop // RUN].reshape(-1, format.run_bytes)
            sizes = _length(taken_lines), span.stop - taken_span.start, _length(taken_span)
            taken = Operator.from_runs(self._instruction_set, levels, np.ascontiguousarray(stored), *sizes, self._exact)
            return self._trimmed(
                taken, slice(lines.start - taken_lines.start, None), slice(span.start - taken_span.start, None)
            )

        unscaled = _transposed(of_lines) if by_columns else of_lines
        scaled = _transposed(self._scaled(_transposed(unscaled), np.broadcast_to(scales, height)))

        def cut(rows: slice, columns: slice) -> Operator:
            # Part of each line would keep the whole of it, unless every line starts a run.
            separable = stride % RUN == 0 or _length(rows if by_columns else columns) == length
            return (scaled if separable else unpacked)(rows, columns)

        return cut

    def _scaled(self, unscaled: Cutter, scales: Floats) -> Cutter:
        def cut(rows: slice, columns: slice) -> Operator:
            return unscaled(rows, columns) @ Operator.from_scales(self._instruction_set, scales[columns].copy())

        return cut

    def _rotated(self, form: Circuit | Haar, amplitudes: Cutter) -> Cutter:
        size = block_size(form)

        def cut(rows: slice, columns: slice) -> Operator:
            blocks = _widened(columns, size)
            if isinstance(form, Haar):
                rotation = self.of_values(haar_matrix(form.seed, size).T).repeated(_length(blocks) // size)
            else:
                turns = gates_of(form).turns().reshape(-1)
                rotation = Operator.from_gates(
                    self._instruction_set, _length(blocks), form.n_qubits, turns, form.entangled
                )
            within = slice(columns.start - blocks.start, columns.stop - blocks.start)
            return self._trimmed(amplitudes(rows, blocks) @ rotation, slice(None), within)

        return cut

    def _scattered(self, kept: Floats, positions: Places, width: int) -> Cutter:
        at_rows, at_columns = np.divmod(positions, width)

        def cut(rows: slice, columns: slice) -> Operator:
            inside = (rows.start <= at_rows) & (at_rows < rows.stop)
            inside &= (columns.start <= at_columns) & (at_columns < columns.stop)
            new_rows = (at_rows[inside] - rows.start).astype(np.int32)
            new_columns = (at_columns[inside] - columns.start).astype(np.int32)
            sizes = _length(rows), _length(columns)
            return Operator.from_entries(self._instruction_set, *sizes, new_rows, new_columns, kept[inside])

        return cut

    def _assembled(self, placed: Sequence[tuple[Cutter, Places, Places]]) -> Cutter:
        """Each part comes with the rows and the columns that it fills, in ascending order."""

        def cut(rows: slice, columns: slice) -> Operator:
            terms = []
            for cut_part, row_places, column_places in placed:
                part_rows = slice(*row_places.searchsorted((rows.start, rows.stop)).tolist())
                part_columns = slice(*column_places.searchsorted((columns.start, columns.stop)).tolist())
                if not (_length(part_rows) and _length(part_columns)):
                    continue
                term = cut_part(part_rows, part_columns)
                if term.rows < _length(rows):
                    term = self._placing(_length(rows), row_places[part_rows] - rows.start) @ term
                if term.columns < _length(columns):
                    term @= self._placing(_length(columns), column_places[part_columns] - columns.start).transposed()
                terms.append(term)
            return _sum_of(terms)

        return cut

    def _trimmed(self, matrix: Operator, rows: slice, columns: slice) -> Operator:
        kept_rows = np.arange(matrix.rows)[rows]
        kept_columns = np.arange(matrix.columns)[columns]
        if len(kept_rows) < matrix.rows:
            matrix = self._placing(matrix.rows, kept_rows).transposed() @ matrix
        if len(kept_columns) < matrix.columns:
            matrix @= self._placing(matrix.columns, kept_columns)
        return matrix

    def _placing(self, rows: int, places: Places) -> Operator:
        return Operator.from_places(self._instruction_set, rows, places.astype(np.int32))


def _sum_of(terms: Sequence[Operator]) -> Operator:
    """As a balanced tree, so that many terms need no deep recursion."""
    middle = len(terms) // 2
    return _sum_of(terms[:middle]) + _sum_of(terms[middle:]) if middle else terms[0]
