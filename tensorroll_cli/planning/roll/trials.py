"""Measures what a form would lose, on a sample of rows where that is enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...formats.arrays import Doubles, Floats
from ...formats.codebook import CodebookFormat
from ...formats.codebook.levels import gaussian_error
from ...formats.dense import contiguous, row_squares
from ...formats.forms import OPEN, Balanced, Circuit, Haar, Leaf, StorageForm, grown, transforms
from ...formats.forms.encoder import FormEncoder
from ...formats.kernels import RUN, STRIP, Blocks
from ...formats.metric import ErrorMetric
from ...formats.protocol import Shape, matrix_of
from ...runtime.lazy import lazy
from ..measuring import sample_rows
from .structure import some_rows

_SMALL = 1 << 15
_ANCHORS = (CodebookFormat("TCQ", 3, "channel"), CodebookFormat("TCQ", 6, "channel"))


Rows = NDArray[np.intp] | slice


@dataclass(frozen=True)
class Stage:
    """Values on their way into a form: `template`'s open leaf, within a region of `shape`."""

    encoder: FormEncoder
    shape: Shape
    template: StorageForm
    inner: Shape
    """Of the values."""
    read: Callable[[Rows], Floats]
    """Makes rows of their matrix. Of most stages, only a sample is ever made."""
    squares: Doubles
    """Each row's sum of squares."""
    metric: ErrorMetric
    with_feedback: bool
    noise: float = 0
    """The loss that it has already taken."""

    @classmethod
    def of(cls, encoder: FormEncoder, values: Floats, metric: ErrorMetric) -> "Stage":
        matrix, fed = values.reshape(matrix_of(values.shape)), metric.hessian is not None
        return cls(encoder, values.shape, OPEN, values.shape, matrix.__getitem__, row_squares(matrix), metric, fed)

    def _holding(self, values: Floats) -> "Stage":
        stage = self.of(self.encoder, values, self.metric)
        return replace(self, inner=stage.inner, read=stage.read, squares=stage.squares)

    def around(self, inner: StorageForm) -> StorageForm:
        return grown(self.template, self.shape, lambda shape: inner)

    def _within(self, form: StorageForm, form_bytes: Blocks) -> "Stage":
        """Its values are still to be put in."""
        (metric,) = transforms.part_metrics(form, form_bytes, self.inner, self.metric, self.encoder.kernels)
        return replace(self, template=self.around(form), metric=metric)

    def through(self, form: StorageForm) -> "Stage":
        """One step further, with all the values. `form` has one open part."""
        form_bytes, (inner,) = transforms.split(form, self.values, self.metric, self.encoder.kernels)
        return self._within(form, form_bytes)._holding(inner)

    def balanced(self, form: Balanced) -> "Stage":
        matrix = self.matrix.T if form.transposed else self.matrix
        form_bytes = transforms.balance(form, some_rows(matrix), self.metric)
        scales = transforms.column_scales(form, form_bytes, matrix.shape[1])

        def read(rows: Rows) -> Floats:
            return contiguous(matrix[rows]) / scales

        return replace(
            self._within(form, form_bytes), inner=matrix.shape, read=read, squares=row_squares(matrix, scales**-2)
        )

    def turned(self, form: Circuit | Haar) -> "Stage":
        """A rotation within rows keeps their sums of squares. Shots add noise, but are not read into the values."""
        exact = form.model_copy(update={"shots": None}) if isinstance(form, Circuit) else form

        def read(rows: Rows) -> Floats:
            return transforms.rotated(exact, self.read(rows), self.encoder.kernels)

        matrix = matrix_of(self.inner)
        if form.part_shapes(self.inner) == [matrix]:
            stage = replace(self._within(form, np.empty(0, np.uint8)), inner=matrix, read=read)
        else:
            stage = replace(self.through(exact), template=self.around(form))
        if not (isinstance(form, Circuit) and form.shots):
            return stage
        shots, size = form.shots, 1 << form.n_qubits
        noise = stage.estimate(lambda rows, _: transforms.sampled(rows.reshape(-1, size), shots, 0).reshape(rows.shape))
        return replace(stage, noise=noise)

    def after(self, template: StorageForm, first: StorageForm, data: Blocks) -> "Stage":
        """What a first stage leaves, given its bytes."""
        return replace(self, template=template)._holding(self.encoder.residual(self.values, first, data))

    @lazy
    def matrix(self) -> Floats:
        return self.read(slice(None))

    @property
    def values(self) -> Floats:
        return self.matrix.reshape(self.inner)

    @lazy
    def weights(self) -> Doubles:
        """In proportion to what each row will lose, once scaled and rounded like the others."""
        return self.squares * self.metric.facing(False).shares

    @lazy
    def _sample(self) -> tuple[Floats, ErrorMetric]:
        """Rows, weighed so that their losses add up to an estimate of the whole's.

        Half of a row's chance goes by its weight and half is even, so that neither heavy nor light rows are missed.
        """
        metric, rows = self.metric.facing(False), len(self.squares)
        if math.prod(self.inner) <= _SMALL or rows <= 16 or not (total := self.weights.sum()):
            return self.values, metric
        chances = (self.weights / total + 1 / rows) / 2
        drawn = np.array(sample_rows(matrix_of(self.inner), chances))
        # The sample's own total is known exactly, which takes out most of the luck of the draw.
        counts = 1 / chances[drawn] * total / ((self.weights[drawn] / chances[drawn]).sum() or 1)
        return self.read(drawn), ErrorMetric(metric.of_rows(drawn).shares * counts, metric.hessian)

    def estimate(self, restore: Callable[[Floats, ErrorMetric], Floats], whole: bool = False) -> float:
        values, metric = (self.values, self.metric.facing(False)) if whole else self._sample
        errors = values - restore(values, metric)
        return float(metric.row_losses(errors.reshape(matrix_of(errors.shape))).sum())

    def loss_in(self, leaf: Leaf, whole: bool = False) -> float:
        def restore(values: Floats, metric: ErrorMetric) -> Floats:
            return self.encoder.decode(leaf, values.shape, self.encoder.encode(leaf, values, metric))

        return self.noise + self.estimate(restore, whole)

    @lazy
    def excess(self) -> list[float]:
        """The trellis's error on these values over its error on Gaussians, at two rates."""
        sample = self._sample[0].reshape(-1, matrix_of(self.inner)[1])
        plain, ratios = ErrorMetric(self._sample[1].shares), []
        for format in _ANCHORS:
            leaf = Leaf(format=format.name)
            errors = sample - self.encoder.decode(leaf, sample.shape, self.encoder.encode(leaf, sample))
            relative = plain.row_losses(errors).sum() / (plain.row_weights(sample).sum() or 1)
            ratios.append(float(relative) / gaussian_error(format.level_count))
        return ratios

    def trellis_costs(self, formats: Sequence[CodebookFormat]) -> list[float]:
        """What each loses for a unit of row weight. Between the two measured rates it is interpolated."""
        hessian, (low, high) = self.metric.facing(False).hessian, self.excess
        pivot, growth = hessian.level if hessian else 1, 0.0
        if hessian and self.with_feedback and len(self.squares) >= RUN // STRIP and (factor := hessian.strip_factor):
            pivot, growth = factor.mean_pivot, factor.growth
        costs = []
        for format in formats:
            along = max((format.bits - _ANCHORS[0].bits) / (_ANCHORS[1].bits - _ANCHORS[0].bits), 0)
            error = gaussian_error(format.level_count) * max(low + (high - low) * along, min(low, high))
            costs.append(pivot * error * (1 + growth * error))
        return costs

    @lazy
    def fixed_bytes(self) -> int:
        return self.template.bytes_of(self.shape) - OPEN.bytes_of(self.inner)

    def merit(self) -> float:
        """Less is better: the logarithm of its loss in the trellis, had its fixed bytes gone to codes."""
        format = CodebookFormat("TCQ", 4.5, "channel")
        loss = self.noise + float(self.weights.sum()) * self.trellis_costs([format])[0]
        bits = 8 * (self.fixed_bytes + format.bytes_of(self.inner)) / math.prod(self.shape)
        return math.log(max(loss, 1e-300)) + math.log(4) * bits
