"""Between values and the bytes of a form."""

from collections.abc import Sequence

import numpy as np

from ...runtime.sizes import rounded
from ...sources.tensor import ARRAY_TYPES, Values
from .. import FORMATS, format_named
from ..hessian import Floats
from ..kernels import Blocks, Kernels
from ..metric import ErrorMetric
from ..protocol import Shape, matrix_of
from . import Leaf, StorageForm, Sum, transforms

SQUARED_ERROR = ErrorMetric()


def joined(sections: Sequence[Blocks]) -> Blocks:
    """Each padded to a multiple of 4 bytes."""
    return np.concatenate([run for one in sections for run in (one, np.zeros(-len(one) % 4, np.uint8))])


def sections(form: StorageForm, shape: Shape, data: Blocks) -> tuple[Blocks, list[tuple[StorageForm, Shape, Blocks]]]:
    """Its own bytes, and its parts."""
    at, parts = form.own_bytes(shape), []
    for part, inner in form.inside(shape):
        parts.append((part, inner, data[rounded(at, 4) : (at := rounded(at, 4) + part.bytes_of(inner))]))
    return data[: form.own_bytes(shape)], parts


class FormEncoder:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def encode(self, form: StorageForm, values: Floats, metric: ErrorMetric = SQUARED_ERROR) -> Blocks:
        if isinstance(form, Leaf):
            return format_named(form.format).encode_array(
                self.kernels, values, metric.facing(False).hessian, bool(form.by_columns)
            )
        if isinstance(form, Sum):
            first = self.encode(form.parts[0], values)
            residual = values - self.decode(form.parts[0], values.shape, first)
            return joined([first, self.encode(form.parts[1], residual, metric)])
        own, parts = transforms.split(form, values, metric, self.kernels)
        metrics = transforms.part_metrics(form, own, values.shape, metric, self.kernels)
        return joined([own, *map(self.encode, form.parts, parts, metrics)])

    def refine(
        self, before: StorageForm, after: StorageForm, shape: Shape, data: Blocks, metric: ErrorMetric = SQUARED_ERROR
    ) -> Blocks:
        """`after` is `before` with other forms in place of leaves."""
        if before == after:
            return data
        if isinstance(before, Leaf):
            return self.encode(after, self.decode(before, shape, data), metric)
        own, parts = sections(before, shape, data)
        metrics = transforms.part_metrics(before, own, shape, metric, self.kernels)
        changes = zip(parts, after.parts, metrics, strict=True)
        return joined([own, *(self.refine(old, new, inner, held, w) for (old, inner, held), new, w in changes)])

    def decode(self, form: StorageForm, shape: Shape, data: Blocks) -> Floats:
        if isinstance(form, Leaf):
            return format_named(form.format).decode_array(self.kernels, data, shape, bool(form.by_columns))
        own, parts = sections(form, shape, data)
        return transforms.join(form, own, [self.decode(*part) for part in parts], shape, self.kernels)

    def restore(self, form: StorageForm, shape: Shape, data: Blocks, dtype: str) -> Values:
        """Bit for bit, if that is how they are stored."""
        if isinstance(form, Leaf) and form.format == dtype:
            return data.view(ARRAY_TYPES[dtype]).reshape(shape)
        return self.narrowed(self.decode(form, shape, data), dtype)

    def narrowed(self, values: Floats, dtype: str) -> Values:
        if dtype == "F32":
            return values
        format = FORMATS[dtype]
        within = values.clip(-format.largest, format.largest).reshape(matrix_of(values.shape))
        return self.kernels.encode(within, format).blocks.view(ARRAY_TYPES[dtype]).reshape(values.shape)
