"""Measures what a form would lose, on a sample of rows where that is enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...formats.codebook import RUN, STRIP, Code, Shape, matrix_of
from ...formats.codebook.levels import gaussian_error
from ...formats.forms import OPEN, Circuit, Form, Haar, Leaf, grown, transforms
from ...formats.forms.encoder import Codec
from ...formats.hessian import Floats
from ...formats.metric import Doubles, Weighing
from ..measuring import sample_rows

_SMALL = 1 << 15
_ANCHORS = (Code("TCQ", 3, "channel"), Code("TCQ", 6, "channel"))


@dataclass(frozen=True)
class Stage:
    """Values on their way into a form: `template`'s open leaf, within a region of `shape`."""

    codec: Codec
    shape: Shape
    template: Form
    values: Floats
    weighing: Weighing
    guided: bool
    noise: float = 0
    """The loss that it has already taken."""
    known: tuple[Doubles, Floats, Weighing] | None = None
    """The rows' weights and the sample, where `values` stands only for its shape."""

    def around(self, inner: Form) -> Form:
        return grown(self.template, self.shape, lambda shape: inner)

    def through(self, form: Form, guided: bool = True) -> "Stage":
        """One step further. `form` has one open part."""
        exact = form.model_copy(update={"shots": None}) if isinstance(form, Circuit) else form
        own, (inner,) = transforms.split(exact, self.values, self.weighing, self.codec.kernels)
        (weighing,) = transforms.part_weighings(form, own, self.values.shape, self.weighing, self.codec.kernels)
        stage = Stage(self.codec, self.shape, self.around(form), inner, weighing, self.guided and guided, self.noise)
        if not (isinstance(form, Circuit) and form.shots):
            return stage
        shots, size = form.shots, 1 << form.n_qubits
        noise = stage.estimate(lambda rows, _: transforms.sampled(rows.reshape(-1, size), shots, 0).reshape(rows.shape))
        return Stage(self.codec, self.shape, stage.template, inner, weighing, stage.guided, noise)

    def turned(self, form: Circuit | Haar) -> "Stage":
        """`through`, for measuring only. A rotation within rows keeps their weights, so only the sample is rotated."""
        sample, weighing = self._sample
        if sample is self.values or form.part_shapes(self.values.shape) != [self.matrix.shape]:
            return self.through(form)
        small = replace(
            self, values=sample, weighing=weighing, known=(weighing.row_weights(sample), sample, weighing)
        ).through(form)
        weighing = Weighing(self.weighing.facing(False).shares, small.weighing.hessian)
        return replace(small, values=self.matrix, weighing=weighing, known=(self.weights, small.values, small.weighing))

    def after(self, template: Form, first: Form) -> "Stage":
        """What a first stage leaves."""
        residual = self.values - self.codec.decode(first, self.shape, self.codec.encode(first, self.values))
        return Stage(self.codec, self.shape, template, residual, self.weighing, self.guided)

    @property
    def matrix(self) -> Floats:
        return self.values.reshape(matrix_of(self.values.shape))

    @cached_property
    def weights(self) -> Doubles:
        return self.known[0] if self.known else self.weighing.facing(False).row_weights(self.matrix)

    @cached_property
    def _sample(self) -> tuple[Floats, Weighing]:
        """Rows, weighed so that their losses add up to an estimate of the whole's.

        Half of a row's chance goes by its weight and half is even, so that neither heavy nor light rows are missed.
        """
        if self.known:
            return self.known[1:]
        weighing, rows = self.weighing.facing(False), len(self.matrix)
        if self.values.size <= _SMALL or rows <= 16 or not (total := self.weights.sum()):
            return self.values, weighing
        chances = (self.weights / total + 1 / rows) / 2
        drawn = np.array(sample_rows(self.matrix.shape, chances))
        # The sample's own total is known exactly, which takes out most of the luck of the draw.
        counts = 1 / chances[drawn] * total / ((self.weights[drawn] / chances[drawn]).sum() or 1)
        return self.matrix[drawn], Weighing(weighing.of_rows(drawn).shares * counts, weighing.hessian)

    def estimate(self, restore: Callable[[Floats, Weighing], Floats], whole: bool = False) -> float:
        values, weighing = (self.values, self.weighing.facing(False)) if whole else self._sample
        errors = values - restore(values, weighing)
        return float(weighing.row_losses(errors.reshape(matrix_of(errors.shape))).sum())

    def loss_in(self, leaf: Leaf, whole: bool = False) -> float:
        def restore(values: Floats, weighing: Weighing) -> Floats:
            return self.codec.decode(leaf, values.shape, self.codec.encode(leaf, values, weighing))

        return self.noise + self.estimate(restore, whole)

    @cached_property
    def _excess(self) -> list[float]:
        """The trellis's error on these values over its error on Gaussians, at two rates."""
        sample = self._sample[0].reshape(-1, self.matrix.shape[1])
        plain, found = Weighing(self._sample[1].shares), []
        for code in _ANCHORS:
            leaf = Leaf(format=code.name)
            errors = sample - self.codec.decode(leaf, sample.shape, self.codec.encode(leaf, sample))
            relative = plain.row_losses(errors).sum() / (plain.row_weights(sample).sum() or 1)
            found.append(float(relative) / gaussian_error(code.level_count))
        return found

    def trellis_costs(self, codes: Sequence[Code]) -> list[float]:
        """What each loses for a unit of row weight. Between the two measured rates it is interpolated."""
        hessian, (low, high) = self.weighing.facing(False).hessian, self._excess
        pivot, growth = hessian.level if hessian else 1, 0.0
        if hessian and self.guided and len(self.matrix) >= RUN // STRIP:
            pivot, growth = hessian.strips.pivot, hessian.strips.growth
        costs = []
        for code in codes:
            along = max((code.bits - _ANCHORS[0].bits) / (_ANCHORS[1].bits - _ANCHORS[0].bits), 0)
            error = gaussian_error(code.level_count) * max(low + (high - low) * along, min(low, high))
            costs.append(pivot * error * (1 + growth * error))
        return costs

    @cached_property
    def fixed_bytes(self) -> int:
        return self.template.bytes_of(self.shape) - OPEN.bytes_of(self.values.shape)

    def merit(self) -> float:
        """Less is better: the logarithm of its loss in the trellis, had its fixed bytes gone to codes."""
        code = Code("TCQ", 4.5, "channel")
        loss = self.noise + float(self.weights.sum()) * self.trellis_costs([code])[0]
        bits = 8 * (self.fixed_bytes + code.bytes_of(self.values.shape)) / math.prod(self.shape)
        return math.log(max(loss, 1e-300)) + math.log(4) * bits
