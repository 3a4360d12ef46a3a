"""Measures what a form would lose, on a sample of rows where that is enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...formats.codebook import CodebookFormat
from ...formats.codebook.levels import gaussian_error
from ...formats.forms import OPEN, Circuit, Haar, Leaf, StorageForm, grown, transforms
from ...formats.forms.encoder import FormEncoder
from ...formats.hessian import Floats
from ...formats.kernels import RUN, STRIP
from ...formats.metric import Doubles, ErrorMetric
from ...formats.protocol import Shape, matrix_of
from ..measuring import sample_rows

_SMALL = 1 << 15
_ANCHORS = (CodebookFormat("TCQ", 3, "channel"), CodebookFormat("TCQ", 6, "channel"))


@dataclass(frozen=True)
class Stage:
    """Values on their way into a form: `template`'s open leaf, within a region of `shape`."""

    encoder: FormEncoder
    shape: Shape
    template: StorageForm
    values: Floats
    metric: ErrorMetric
    with_feedback: bool
    noise: float = 0
    """The loss that it has already taken."""
    known: tuple[Doubles, Floats, ErrorMetric] | None = None
    """The rows' weights and the sample, where `values` stands only for its shape."""

    def around(self, inner: StorageForm) -> StorageForm:
        return grown(self.template, self.shape, lambda shape: inner)

    def through(self, form: StorageForm, with_feedback: bool = True) -> "Stage":
        """One step further. `form` has one open part."""
        exact = form.model_copy(update={"shots": None}) if isinstance(form, Circuit) else form
        own, (inner,) = transforms.split(exact, self.values, self.metric, self.encoder.kernels)
        (metric,) = transforms.part_metrics(form, own, self.values.shape, self.metric, self.encoder.kernels)
        stage = Stage(
            self.encoder, self.shape, self.around(form), inner, metric, self.with_feedback and with_feedback, self.noise
        )
        if not (isinstance(form, Circuit) and form.shots):
            return stage
        shots, size = form.shots, 1 << form.n_qubits
        noise = stage.estimate(lambda rows, _: transforms.sampled(rows.reshape(-1, size), shots, 0).reshape(rows.shape))
        return Stage(self.encoder, self.shape, stage.template, inner, metric, stage.with_feedback, noise)

    def turned(self, form: Circuit | Haar) -> "Stage":
        """`through`, for measuring only. A rotation within rows keeps their weights, so only the sample is rotated."""
        sample, metric = self._sample
        if sample is self.values or form.part_shapes(self.values.shape) != [self.matrix.shape]:
            return self.through(form)
        small = replace(self, values=sample, metric=metric, known=(metric.row_weights(sample), sample, metric)).through(
            form
        )
        metric = ErrorMetric(self.metric.facing(False).shares, small.metric.hessian)
        return replace(small, values=self.matrix, metric=metric, known=(self.weights, small.values, small.metric))

    def after(self, template: StorageForm, first: StorageForm) -> "Stage":
        """What a first stage leaves."""
        residual = self.values - self.encoder.decode(first, self.shape, self.encoder.encode(first, self.values))
        return Stage(self.encoder, self.shape, template, residual, self.metric, self.with_feedback)

    @property
    def matrix(self) -> Floats:
        return self.values.reshape(matrix_of(self.values.shape))

    @cached_property
    def weights(self) -> Doubles:
        return self.known[0] if self.known else self.metric.facing(False).row_weights(self.matrix)

    @cached_property
    def _sample(self) -> tuple[Floats, ErrorMetric]:
        """Rows, weighed so that their losses add up to an estimate of the whole's.

        Half of a row's chance goes by its weight and half is even, so that neither heavy nor light rows are missed.
        """
        if self.known:
            return self.known[1:]
        metric, rows = self.metric.facing(False), len(self.matrix)
        if self.values.size <= _SMALL or rows <= 16 or not (total := self.weights.sum()):
            return self.values, metric
        chances = (self.weights / total + 1 / rows) / 2
        drawn = np.array(sample_rows(self.matrix.shape, chances))
        # The sample's own total is known exactly, which takes out most of the luck of the draw.
        counts = 1 / chances[drawn] * total / ((self.weights[drawn] / chances[drawn]).sum() or 1)
        return self.matrix[drawn], ErrorMetric(metric.of_rows(drawn).shares * counts, metric.hessian)

    def estimate(self, restore: Callable[[Floats, ErrorMetric], Floats], whole: bool = False) -> float:
        values, metric = (self.values, self.metric.facing(False)) if whole else self._sample
        errors = values - restore(values, metric)
        return float(metric.row_losses(errors.reshape(matrix_of(errors.shape))).sum())

    def loss_in(self, leaf: Leaf, whole: bool = False) -> float:
        def restore(values: Floats, metric: ErrorMetric) -> Floats:
            return self.encoder.decode(leaf, values.shape, self.encoder.encode(leaf, values, metric))

        return self.noise + self.estimate(restore, whole)

    @cached_property
    def _excess(self) -> list[float]:
        """The trellis's error on these values over its error on Gaussians, at two rates."""
        sample = self._sample[0].reshape(-1, self.matrix.shape[1])
        plain, found = ErrorMetric(self._sample[1].shares), []
        for format in _ANCHORS:
            leaf = Leaf(format=format.name)
            errors = sample - self.encoder.decode(leaf, sample.shape, self.encoder.encode(leaf, sample))
            relative = plain.row_losses(errors).sum() / (plain.row_weights(sample).sum() or 1)
            found.append(float(relative) / gaussian_error(format.level_count))
        return found

    def trellis_costs(self, formats: Sequence[CodebookFormat]) -> list[float]:
        """What each loses for a unit of row weight. Between the two measured rates it is interpolated."""
        hessian, (low, high) = self.metric.facing(False).hessian, self._excess
        pivot, growth = hessian.level if hessian else 1, 0.0
        if hessian and self.with_feedback and len(self.matrix) >= RUN // STRIP and (factor := hessian.strip_factor):
            pivot, growth = factor.mean_pivot, factor.growth
        costs = []
        for format in formats:
            along = max((format.bits - _ANCHORS[0].bits) / (_ANCHORS[1].bits - _ANCHORS[0].bits), 0)
            error = gaussian_error(format.level_count) * max(low + (high - low) * along, min(low, high))
            costs.append(pivot * error * (1 + growth * error))
        return costs

    @cached_property
    def fixed_bytes(self) -> int:
        return self.template.bytes_of(self.shape) - OPEN.bytes_of(self.values.shape)

    def merit(self) -> float:
        """Less is better: the logarithm of its loss in the trellis, had its fixed bytes gone to codes."""
        format = CodebookFormat("TCQ", 4.5, "channel")
        loss = self.noise + float(self.weights.sum()) * self.trellis_costs([format])[0]
        bits = 8 * (self.fixed_bytes + format.bytes_of(self.values.shape)) / math.prod(self.shape)
        return math.log(max(loss, 1e-300)) + math.log(4) * bits
