"""Between values and the bytes of a form."""

from collections.abc import Iterable, Iterator

import numpy as np

from ...sources.tensor import ARRAY_TYPES, Values
from .. import dense, format_named
from ..arrays import Floats
from ..kernels import Blocks
from ..metric import ErrorMetric
from ..protocol import Kernels, Shape, matrix_of
from . import OPEN, Leaf, StorageForm, Sum, transforms
from .decoding import decoded, row_reader, sections, windows_for

SQUARED_ERROR = ErrorMetric()


def joined(sections: Iterable[Blocks]) -> Blocks:
    """Each padded to a multiple of 4 bytes."""
    runs = [run for section in sections for run in (section, np.zeros(-len(section) % 4, np.uint8)) if len(run)]
    return runs[0] if len(runs) == 1 else np.concatenate([np.empty(0, np.uint8), *runs])


class FormEncoder:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def encode(self, form: StorageForm, values: Floats, metric: ErrorMetric = SQUARED_ERROR) -> Blocks:
        made = self._encoded(form, values, metric)
        return joined(made) if form.parts else next(made)

    def _encoded(self, form: StorageForm, values: Floats, metric: ErrorMetric) -> Iterator[Blocks]:
        """Its sections, and those of its parts in their places."""
        if isinstance(form, Leaf):
            hessian = metric.facing(False).hessian
            yield format_named(form.format).encode_array(self.kernels, values, hessian, bool(form.by_columns))
        elif isinstance(form, Sum):
            first = self.encode(form.parts[0], values)
            yield first
            yield from self._encoded(form.parts[1], self.residual(values, form.parts[0], first), metric)
        else:
            head, parts = transforms.split(form, values, metric, self.kernels)
            yield head
            metrics = transforms.part_metrics(form, head, values.shape, metric, self.kernels)
            for part in zip(form.parts, parts, metrics, strict=True):
                yield from self._encoded(*part)

    def refine(
        self, before: StorageForm, after: StorageForm, shape: Shape, data: Blocks, metric: ErrorMetric = SQUARED_ERROR
    ) -> Blocks:
        """`after` is `before` with other forms in place of leaves."""
        made = self._refined(before, after, shape, data, metric)
        return joined(made) if after.parts else next(made)

    def _refined(
        self, before: StorageForm, after: StorageForm, shape: Shape, data: Blocks, metric: ErrorMetric
    ) -> Iterator[Blocks]:
        if before == after:
            yield data
        elif isinstance(before, Leaf):
            values = data.view(np.float32).reshape(shape) if before == OPEN else self.decode(before, shape, data)
            yield from self._encoded(after, values, metric)
        else:
            head, parts = sections(before, shape, data)
            yield head
            metrics = transforms.part_metrics(before, head, shape, metric, self.kernels)
            for (old, inner, held), new, within in zip(parts, after.parts, metrics, strict=True):
                yield from self._refined(old, new, inner, held, within)

    def decode(self, form: StorageForm, shape: Shape, data: Blocks) -> Floats:
        return decoded(form, shape, data, self.kernels)

    def residual(self, values: Floats, form: StorageForm, data: Blocks) -> Floats:
        """What the form's bytes miss of the values."""
        read = row_reader(form, values.shape, data, self.kernels)
        matrix = values.reshape(matrix_of(values.shape))
        missed = np.empty(matrix.shape, np.float32)
        for rows in windows_for(self.kernels, matrix.shape):
            np.subtract(matrix[rows], read(rows), out=missed[rows])
        return missed.reshape(values.shape)

    def restore(self, form: StorageForm, shape: Shape, data: Blocks, dtype: str) -> Values:
        """Bit for bit, if that is how they are stored."""
        if isinstance(form, Leaf) and form.format == dtype:
            return data.view(ARRAY_TYPES[dtype]).reshape(shape)
        read = row_reader(form, shape, data, self.kernels)
        values = np.empty(matrix_of(shape), ARRAY_TYPES[dtype])
        for rows in windows_for(self.kernels, values.shape):
            dense.narrow_into(read(rows), values[rows])
        return values.reshape(shape)
