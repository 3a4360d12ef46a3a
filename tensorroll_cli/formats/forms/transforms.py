"""For each form with parts: how values come apart, what its parts' errors then cost, and how they are put together."""

import math

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ..codebook.scales import HALF_STEP, pack_scales, rounded_up, unpack_scales
from ..hessian import Floats, Hessian
from ..kernels import Blocks, Gates, Kernels
from ..metric import ErrorMetric
from ..protocol import Shape, in_rows, matrix_of
from . import Balanced, Circuit, Haar, Product, Routed, Sparse, Split, StorageForm, Sum, first_half
from .lowrank import factors
from .seeded import haar_matrix, signs

_CACHED_BLOCKS = 512
_NOTHING = np.empty(0, np.uint8)


def split(form: StorageForm, values: Floats, metric: ErrorMetric, kernels: Kernels) -> tuple[Blocks, list[Floats]]:
    """The form's own bytes, and its parts' values."""
    matrix = values.reshape(matrix_of(values.shape))
    match form:
        case Balanced():
            matrix = np.ascontiguousarray(matrix.T) if form.transposed else matrix
            own = _balance(matrix, form.block, metric.facing(bool(form.transposed)))
            return own, [matrix / _column_scales(form, own, matrix.shape[1])]
        case Circuit() | Haar():
            blocks = in_rows(values, _size(form))
            if isinstance(form, Circuit) and form.shots:
                blocks = kernels.sample_gates(blocks, gates_of(form), form.shots, form.seed or 0)
            else:
                blocks = _rotated(form, blocks, kernels)
            return _NOTHING, [blocks.reshape(form.part_shapes(values.shape)[0])]
        case Routed():
            groups = np.empty(len(matrix), np.uint8)
            order = np.argsort(-metric.facing(False).row_weights(matrix), kind="stable")
            groups[order] = np.repeat(range(len(form.counts)), form.counts)
            bits = np.unpackbits(groups[:, None], axis=1, count=form.index_bits, bitorder="little")
            own = np.packbits(bits, bitorder="little")
            return own, [matrix[rows] for rows in _routes(form, own)]
        case Product():
            return _NOTHING, list(factors(matrix, form.rank))
        case Sparse():
            if not form.keep:
                return _NOTHING, []
            mask = _greatest(np.abs(values).reshape(-1), form.keep)
            listed = np.flatnonzero(mask).astype("<u4").view(np.uint8)
            own = listed if form.listed(values.shape) else np.packbits(mask, bitorder="little")
            return own, [values.reshape(-1)[mask]]
        case Split():
            return _NOTHING, np.split(values, [first_half(values.shape[form.axis])], form.axis)
    raise InputError(f"values cannot be put in a {form.form} form")


def part_metrics(
    form: StorageForm, own: Blocks, shape: Shape, metric: ErrorMetric, kernels: Kernels
) -> list[ErrorMetric]:
    if isinstance(form, Sum):
        return [metric, metric]
    metric = metric.facing(isinstance(form, Balanced) and bool(form.transposed))
    hessian = metric.hessian
    match form:
        case Balanced() if hessian:
            scales = _column_scales(form, own, len(hessian.matrix))
            return [ErrorMetric(metric.shares, Hessian(hessian.matrix * scales * scales[:, None]))]
        case Circuit() | Haar() if hessian and form.part_shapes(shape) == [matrix_of(shape)]:
            matrix = hessian.matrix
            for _ in range(2):
                matrix = _rotated(form, matrix.reshape(-1, _size(form)), kernels).reshape(matrix.shape).T
            return [ErrorMetric(metric.shares, Hessian(matrix))]
        case Routed():
            return [metric.of_rows(rows) for rows in _routes(form, own)]
    return [metric.blurred()] * len(form.parts)


def join(form: StorageForm, own: Blocks, parts: list[Floats], shape: Shape, kernels: Kernels) -> Floats:
    """The parts may be overwritten."""
    size = math.prod(shape)
    match form:
        case Balanced():
            values = np.multiply(parts[0], _column_scales(form, own, parts[0].shape[1]), out=parts[0])
            values = values.T if form.transposed else values
        case Circuit():
            values = kernels.apply_gates(parts[0].reshape(-1, _size(form)), gates_of(form, inverse=True))
            values = values.reshape(-1)[:size]
        case Haar():
            values = (parts[0].reshape(-1, form.size) @ haar_matrix(form.seed, form.size).T).reshape(-1)[:size]
        case Routed():
            values = np.empty(matrix_of(shape), np.float32)
            for rows, part in zip(_routes(form, own), parts, strict=True):
                values[rows] = part
        case Product():
            values = parts[0].T @ parts[1]
        case Sparse():
            values = np.zeros(size, np.float32)
            if form.keep:
                values[_positions(form, own, shape)] = parts[0]
        case Sum():
            values = np.add(parts[0], parts[1], out=parts[1])
        case Split():
            values = np.concatenate(parts, form.axis)
        case _:
            raise InputError(f"a {form.form} form holds no values to compute with")
    return values.reshape(shape)


def gates_of(form: Circuit, inverse: bool = False) -> Gates:
    angles = (form.angles,) * form.n_qubits if isinstance(form.angles, float) else form.angles or ()
    return Gates(form.n_qubits, angles, form.entangled, inverse)


def sampled(blocks: Floats, shots: int, seed: int) -> Floats:
    """Magnitudes estimated from so many measurements of each state. Signs and norms are kept classically."""
    squares = np.square(blocks, dtype=np.float64)
    energy = squares.sum(1, keepdims=True)
    counts = np.random.default_rng(seed).multinomial(shots, squares / np.maximum(energy * (1 + 1e-12), 1e-300))
    return np.asarray(np.copysign(np.sqrt(counts / shots * energy), blocks), np.float32)


def _size(form: Circuit | Haar) -> int:
    return form.size if isinstance(form, Haar) else 1 << form.n_qubits


def _rotated(form: Circuit | Haar, blocks: Floats, kernels: Kernels) -> Floats:
    if isinstance(form, Circuit):
        return kernels.apply_gates(blocks, gates_of(form))
    # In double precision, so that the order of the sums all but never shows in the result.
    turn, rotated = haar_matrix(form.seed, form.size).astype(np.float64), np.empty(blocks.shape, np.float32)
    for first in range(0, len(blocks), _CACHED_BLOCKS):
        rotated[first : first + _CACHED_BLOCKS] = blocks[first : first + _CACHED_BLOCKS].astype(np.float64) @ turn
    return rotated


def _balance(matrix: Floats, block: int | None, metric: ErrorMetric) -> Blocks:
    """After a rotation all columns err alike, and the loss is least with scales of (variance / importance)^(1/4)."""
    squares = np.square(matrix)
    energies = squares.sum(1, keepdims=True)
    squares /= energies + np.float32(1e-3 * energies.mean(dtype=np.float64) + 1e-37)
    variances = squares.sum(0).astype(np.float64)
    variances += 1e-4 * variances.mean() + 1e-30
    wanted = np.sqrt(variances / (metric.hessian.matrix.diagonal() if metric.hessian else 1))
    if block and len(wanted) % block == 0:
        wanted *= (variances / wanted).reshape(-1, block).mean(1).repeat(block)
    return pack_scales(*rounded_up(np.sqrt(wanted / wanted.mean()).astype(np.float32) * HALF_STEP))


def _column_scales(form: Balanced, own: Blocks, columns: int) -> Floats:
    return unpack_scales(own, columns) * signs(form.seed, columns)


def _routes(form: Routed, own: Blocks) -> list[NDArray[np.intp]]:
    """The rows of each group."""
    rows = sum(form.counts)
    bits = np.unpackbits(own, count=rows * form.index_bits, bitorder="little").reshape(rows, form.index_bits)
    order = np.argsort(bits @ (1 << np.arange(form.index_bits)), kind="stable")
    return np.split(order, np.cumsum(form.counts)[:-1])


def _greatest(magnitudes: Floats, keep: int) -> NDArray[np.bool_]:
    """Ties go to the earliest."""
    least = np.partition(magnitudes, -keep)[-keep]
    mask: NDArray[np.bool_] = magnitudes > least
    mask[np.flatnonzero(magnitudes == least)[: keep - np.count_nonzero(mask)]] = True
    return mask


def _positions(form: Sparse, own: Blocks, shape: Shape) -> NDArray[np.intp]:
    size = math.prod(shape)
    at = own.view("<u4") if form.listed(shape) else np.flatnonzero(np.unpackbits(own, count=size, bitorder="little"))
    if len(at) != form.keep or at.max() >= size:
        raise InputError("the positions of a sparse form do not fit it")
    return at.astype(np.intp)
