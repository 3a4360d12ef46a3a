"""One leaf's candidates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...formats.arrays import Floats
from ...formats.codebook import CodebookFormat
from ...formats.forms import (
    OPEN,
    Balanced,
    Circuit,
    Haar,
    Leaf,
    Product,
    Routed,
    Sparse,
    StorageForm,
    Sum,
    grown,
    usual_haar_size,
    usual_qubits,
)
from ...formats.forms.encoder import joined
from ...formats.kernels import RUN, STRIP, Blocks
from ...formats.protocol import Format, Shape, matrix_of
from ...sources.scan import extent
from .candidates import Candidate, convex, given, together
from .search import Search
from .structure import better_transposed, paying_outliers, paying_rank, row_groups, spread, takes_few_values
from .trials import Stage

_LONGEST_NAME = CodebookFormat("TCQ", 4.125, "channel")
_LEAST_ZEROS = 0.2
_LUCK = 0.03
"""A sample's loss may be off by this much. No rotation beats one that leaves the values so close to Gaussian."""
_WHOLE_IN_FACTORS = 0.01
"""Factors alone are offered only where they leave less than this share of the energy."""


class Leaves:
    """For one band of a tensor. The rotation that measures best on the first stage is kept for the others."""

    def __init__(self, search: Search, dtype: str) -> None:
        self._search, self._dtype = search, dtype
        self._trellis = [
            format
            for format in search.formats
            if isinstance(format, CodebookFormat) and format.trellis and format.scales == "channel"
        ]
        self._plain = [format for format in search.formats if format not in self._trellis]
        self._low_rank = not {"FACTORIZE", "RECONSTRUCTED"} <= search.without
        self._way: tuple[str | None, str | None] | None = None

    def candidates(self, stage: Stage, index_bytes: Callable[[StorageForm], int]) -> list[Candidate[StorageForm]]:
        search, values, first = self._search, stage.values, self._way is None

        def candidate(form: StorageForm, loss: float) -> Candidate[StorageForm]:
            return Candidate(form.bytes_of(stage.shape) + index_bytes(form), loss, given(form))

        def allowed(decision: str) -> bool:
            return decision not in search.without

        reach = extent(values)
        kept = values.size - reach.zeros
        if not kept and allowed("PRUNED"):
            return [candidate(Sparse(keep=0), 0)]
        # The usual formats seldom win, so halves are spared measuring them.
        plain = self._plain
        if search.free:
            few = first and takes_few_values(values)
            plain = [format for format in plain if (few if isinstance(format, CodebookFormat) else first)]
        direct = self._rotated(stage, None, "circuit") if search.quantum_policy == "force" and plain else stage
        candidates = [candidate(*_in_format(direct, format)) for format in plain]
        candidates += self._in_trellis(stage, index_bytes)
        if search.free and allowed("PRESERVE"):
            candidates.append(candidate(Leaf(format=self._dtype), 0))
        if 0 < kept < (1 - _LEAST_ZEROS) * values.size and allowed("PRUNED"):
            survivors = replace(stage.through(Sparse(keep=kept, parts=(OPEN,))), with_feedback=False)
            candidates += [candidate(*_in_format(survivors, format)) for format in self._plain]
            candidates += self._in_trellis(survivors, index_bytes)
            if search.free:
                candidates.append(candidate(survivors.around(Leaf(format=self._dtype)), 0))
        energy = float(stage.squares.sum()) if search.free else 0
        if not energy:
            return candidates

        stages: list[tuple[StorageForm, Blocks]] = []
        low = paying_rank(stage.matrix, energy, reach.largest, search.rank) if self._low_rank else None
        # What does not pay in the whole is not looked for in its halves.
        self._low_rank &= bool(low) or not first
        if low:
            factors, bits, left = low
            stages.append(_in_factors(stage, factors, f"INT{bits}"))
            for name in ("INT6", "INT8", "F32") if left < _WHOLE_IN_FACTORS and allowed("FACTORIZE") else ():
                form, data = _in_factors(stage, factors, name)
                rest = stage.after(form, form, data)
                candidates.append(candidate(form, rest.estimate(lambda values, _: np.zeros_like(values))))
        if allowed("RECONSTRUCTED"):
            if outliers := paying_outliers(values, energy, reach.largest):
                # Their rounding errors stay in the residual, and must not stand out there.
                mild = self._dtype == "F32" and reach.largest < 256 * np.median(np.abs(values.flat[::97]))
                form = Sparse(keep=outliers, parts=(Leaf(format="BF16" if mild else self._dtype),))
                stages.append((form, stage.encoder.encode(form, values)))
            for form, data in stages:
                candidates += self._in_trellis(stage.after(Sum(parts=(form, OPEN)), form, data), index_bytes)
        return candidates

    def _rotated(self, stage: Stage, balance: str | None, rotation: str | None) -> Stage:
        search, shape = self._search, matrix_of(stage.inner)
        if balance and len(stage.inner) > 1:
            shape = shape[::-1] if balance == "rows" else shape
            block = {"haar": usual_haar_size(shape), "circuit": 1 << usual_qubits(shape)}.get(rotation or "")
            stage = stage.balanced(
                Balanced(transposed=balance == "rows" or None, seed=search.seed, block=block, parts=(OPEN,))
            )
        if rotation == "haar":
            return stage.turned(Haar(size=usual_haar_size(shape), seed=search.seed, parts=(OPEN,)))
        if rotation == "circuit":
            readout = {"shots": search.shots, "seed": search.seed if search.shots else None}
            gates = {"n_qubits": usual_qubits(shape), "angles": math.pi / 2, "entangled": True, "parts": (OPEN,)}
            return stage.turned(Circuit.model_validate(gates | readout))
        return stage

    def _best_rotated(self, stage: Stage) -> Stage:
        if self._way:
            return self._rotated(stage, *self._way)
        search, metric, shape = self._search, stage.metric, stage.matrix.shape
        rotations: list[str | None] = []
        if search.quantum_policy != "off" and "QUANTUM-ENCODED" not in search.without:
            rotations.append("circuit")
        if "haar" not in search.without:
            rotations.append("haar")
        rotations = rotations or [None]
        balances: list[str | None] = [None]
        if "balance" not in search.without and len(stage.matrix) >= 16:
            by_rows = metric.transposed if metric.hessian else better_transposed(stage.matrix, stage.squares)
            balances.insert(0, "rows" if by_rows else "columns")
        tried: dict[tuple[str | None, str | None], Stage] = {}
        for balance in balances[:1] if metric.hessian else balances:
            tried[balance, rotations[0]] = self._rotated(stage, balance, rotations[0])
        self._way = min(tried, key=lambda way: tried[way].merit())
        best = tried[self._way]
        if rotations[1:] and (best.noise or _straddles(best, shape) or best.excess[0] > 1 + _LUCK):
            way = (self._way[0], rotations[1])
            other = self._rotated(stage, *way)
            if other.merit() < best.merit() - _LUCK:
                self._way, best = way, other
        return best

    def _within_rows(self, stage: Stage, rotated: Stage) -> Stage:
        """Blocks that straddle rows cannot run packed, so a transpose that has them must win by more than luck.

        It may win only until a first stage has taken out what sets the columns apart.
        """
        balance, rotation = self._way or (None, None)
        shape = matrix_of(stage.inner)
        if balance != "rows" or len(stage.inner) < 2 or stage.metric.hessian or not _straddles(rotated, shape):
            return rotated
        upright = self._rotated(stage, "columns", rotation)
        as_good = self._routed_merit(upright) < self._routed_merit(rotated) + _LUCK
        return upright if as_good and not _straddles(upright, shape) else rotated

    def _routed_merit(self, stage: Stage) -> float:
        """With what a rate for each row would gain."""
        return stage.merit() - (0 if "ROUTED" in self._search.without else spread(stage.weights))

    def _in_trellis(self, stage: Stage, index_bytes: Callable[[StorageForm], int]) -> Iterator[Candidate[StorageForm]]:
        codes = self._trellis
        if not codes:
            return
        stage = self._within_rows(stage, self._best_rotated(stage))
        costs, (rows, columns), with_feedback = stage.trellis_costs(codes), matrix_of(stage.inner), stage.with_feedback
        groupings = [[(rows, float(stage.weights.sum()))]]
        if "ROUTED" not in self._search.without and spread(stage.weights) > 0.01:
            for count in (2, 4):
                groups = row_groups(stage.weights, count)
                if len(groups) > count // 2:
                    groupings.append(groups)
        rates = [Candidate(code.run_bytes, cost, given(code)) for code, cost in zip(codes, costs, strict=True)]
        efficient = convex(rates)
        for groups in groupings:
            counts = tuple(count for count, _ in groups)
            whole = partial(_grouped, stage.template, stage.shape, counts, columns, with_feedback)
            example = whole([_LONGEST_NAME] * len(groups))
            items, fixed = [], example.bytes_of(stage.shape) + index_bytes(example)
            for count, weight in groups:
                by_columns, noise = with_feedback and count >= RUN // STRIP, stage.noise / len(groups)
                runs = _LONGEST_NAME.runs((count, columns), by_columns)
                fixed -= _LONGEST_NAME.table_bytes + runs * _LONGEST_NAME.run_bytes
                candidates = efficient if len(groups) > 1 else rates
                items.append(
                    [
                        Candidate(make().table_bytes + runs * size, noise + weight * cost, make)
                        for size, cost, make in candidates
                    ]
                )
            if len(groups) > 1:
                yield from together(items, whole, fixed)
            else:
                yield from (Candidate(fixed + size, loss, partial(whole, [make()])) for size, loss, make in items[0])


def _straddles(stage: Stage, matrix: Shape) -> bool:
    """Whether its rotation's blocks cross from one row of the matrix, or of its transpose, to the next."""
    return stage.inner not in (matrix, matrix[::-1])


def _grouped(
    template: StorageForm,
    shape: Shape,
    counts: tuple[int, ...],
    columns: int,
    with_feedback: bool,
    codes: list[CodebookFormat],
) -> StorageForm:
    leaves = tuple(Leaf.of(code, (count, columns), with_feedback) for code, count in zip(codes, counts, strict=True))
    return grown(template, shape, lambda _: Routed(counts=counts, parts=leaves) if len(counts) > 1 else leaves[0])


def _in_factors(stage: Stage, factors: tuple[Floats, Floats], format: str) -> tuple[StorageForm, Blocks]:
    leaf = Leaf(format=format)
    form = Product(rank=len(factors[0]), parts=(leaf, leaf))
    return form, joined(stage.encoder.encode(leaf, factor) for factor in factors)


def _in_format(stage: Stage, format: Format) -> tuple[StorageForm, float]:
    leaf = Leaf.of(format, stage.inner, stage.with_feedback)
    return stage.around(leaf), stage.loss_in(leaf, whole=isinstance(format, CodebookFormat) and "x" in format.scales)
