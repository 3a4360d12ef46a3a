"""For each form with parts: how values come apart, and what its parts' errors then cost."""

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from .. import dense
from ..arrays import Floats
from ..codebook.scales import HALF_STEP, pack_scales, rounded_up, unpack_scales
from ..hessian import Hessian
from ..kernels import Blocks, Gates
from ..metric import ErrorMetric
from ..protocol import Kernels, Shape, in_rows, matrix_of
from . import Balanced, Circuit, Haar, Product, Routed, Sparse, Split, StorageForm, Sum, first_half
from .lowrank import factors
from .seeded import haar_matrix, signs

_SAMPLE_STEP = 61
"""Every so many values give a bound that rules out most of the others."""
_NOTHING = np.empty(0, np.uint8)


def split(form: StorageForm, values: Floats, metric: ErrorMetric, kernels: Kernels) -> tuple[Blocks, list[Floats]]:
    """The head, which is the form's own bytes, and its parts' values."""
    matrix = values.reshape(matrix_of(values.shape))
    match form:
        case Balanced():
            matrix = dense.contiguous(matrix.T) if form.transposed else matrix
            head = balance(form, matrix, metric)
            return head, [matrix / column_scales(form, head, matrix.shape[1])]
        case Circuit() | Haar():
            blocks = in_rows(values, block_size(form))
            if isinstance(form, Circuit) and form.shots:
                blocks = kernels.sample_gates(blocks, gates_of(form), form.shots, form.seed or 0)
            else:
                blocks = rotated(form, blocks, kernels)
            return _NOTHING, [blocks.reshape(form.part_shapes(values.shape)[0])]
        case Routed():
            groups = np.empty(len(matrix), np.uint8)
            order = np.argsort(-metric.facing(False).row_weights(matrix), kind="stable")
            groups[order] = np.repeat(range(len(form.counts)), form.counts)
            bits = np.unpackbits(groups[:, None], axis=1, count=form.index_bits, bitorder="little")
            head = np.packbits(bits, bitorder="little")
            return head, [matrix[rows] for rows in routes(form, head)]
        case Product():
            return _NOTHING, list(factors(matrix, form.rank))
        case Sparse():
            if not form.keep:
                return _NOTHING, []
            places = _greatest(values, form.keep)
            kept = [values.reshape(-1)[places]]
            if form.listed(values.shape):
                return places.astype("<u4").view(np.uint8), kept
            mask = np.zeros(values.size, bool)
            mask[places] = True
            return np.packbits(mask, bitorder="little"), kept
        case Split():
            return _NOTHING, np.split(values, [first_half(values.shape[form.axis])], form.axis)
    raise InputError(f"values cannot be put in a {form.form} form")


def part_metrics(
    form: StorageForm, head: Blocks, shape: Shape, metric: ErrorMetric, kernels: Kernels
) -> list[ErrorMetric]:
    if isinstance(form, Sum):
        return [metric, metric]
    metric = metric.facing(isinstance(form, Balanced) and bool(form.transposed))
    hessian = metric.hessian
    match form:
        case Balanced() if hessian:
            scales = column_scales(form, head, len(hessian.matrix))
            return [ErrorMetric(metric.shares, Hessian(hessian.matrix * scales * scales[:, None]))]
        case Circuit() | Haar() if hessian and form.part_shapes(shape) == [matrix_of(shape)]:
            matrix = hessian.matrix
            for _ in range(2):
                matrix = rotated(form, dense.contiguous(matrix), kernels).T
            return [ErrorMetric(metric.shares, Hessian(dense.contiguous(matrix)))]
        case Routed():
            return [metric.of_rows(rows) for rows in routes(form, head)]
    return [metric.blurred()] * len(form.parts)


def gates_of(form: Circuit, inverse: bool = False) -> Gates:
    angles = (form.angles,) * form.n_qubits if isinstance(form.angles, float) else form.angles or ()
    return Gates(form.n_qubits, angles, form.entangled, inverse)


def sampled(blocks: Floats, shots: int, seed: int) -> Floats:
    """Magnitudes estimated from so many measurements of each state. Signs and norms are kept classically."""
    squares = np.square(blocks, dtype=np.float64)
    energy = squares.sum(1, keepdims=True)
    counts = np.random.default_rng(seed).multinomial(shots, squares / np.maximum(energy * (1 + 1e-12), 1e-300))
    return np.asarray(np.copysign(np.sqrt(counts / shots * energy), blocks), np.float32)


def block_size(form: Circuit | Haar) -> int:
    return form.size if isinstance(form, Haar) else 1 << form.n_qubits


def rotated(form: Circuit | Haar, blocks: Floats, kernels: Kernels, inverse: bool = False) -> Floats:
    """Its rows are whole blocks."""
    each = blocks.reshape(-1, block_size(form))
    if isinstance(form, Circuit):
        return kernels.apply_gates(each, gates_of(form, inverse)).reshape(blocks.shape)
    turn = haar_matrix(form.seed, form.size)
    return dense.product(each, turn.T if inverse else turn).reshape(blocks.shape)


def balance(form: Balanced, matrix: Floats, metric: ErrorMetric) -> Blocks:
    """After a rotation all columns err alike, and the loss is least with scales of (variance / importance)^(1/4).

    The matrix is that of the form's part.
    """
    energies = dense.row_squares(matrix)
    hessian = metric.facing(bool(form.transposed)).hessian
    variances = dense.row_squares(matrix.T, (1 / (energies + 1e-3 * energies.mean() + 1e-37)).astype(np.float32))
    variances += 1e-4 * variances.mean() + 1e-30
    wanted = np.sqrt(variances / (hessian.matrix.diagonal() if hessian else 1))
    block = form.block
    if block and len(wanted) % block == 0:
        wanted *= (variances / wanted).reshape(-1, block).mean(1).repeat(block)
    return pack_scales(*rounded_up(np.sqrt(wanted / wanted.mean()).astype(np.float32) * HALF_STEP))


def column_scales(form: Balanced, head: Blocks, columns: int) -> Floats:
    return unpack_scales(head, columns) * signs(form.seed, columns)


def routes(form: Routed, head: Blocks) -> list[NDArray[np.intp]]:
    """The rows of each group."""
    rows = sum(form.counts)
    bits = np.unpackbits(head, count=rows * form.index_bits, bitorder="little").reshape(rows, form.index_bits)
    order = np.argsort(bits @ (1 << np.arange(form.index_bits)), kind="stable")
    return np.split(order, np.cumsum(form.counts)[:-1])


def _greatest(values: Floats, keep: int) -> NDArray[np.intp]:
    """The places of those of greatest magnitude, in order. Ties go to the earliest."""
    flat = values.reshape(-1)
    every = _SAMPLE_STEP
    sample = np.abs(flat[::every])
    above = 2 * keep // every + 8
    places = dense.places_beyond(flat, np.partition(sample, -above)[-above]) if above < len(sample) // 4 else None
    if places is not None and len(places) < keep:
        places = None
    magnitudes = np.abs(flat if places is None else flat[places])
    least = np.partition(magnitudes, -keep)[-keep]
    mask = magnitudes > least
    mask[np.flatnonzero(magnitudes == least)[: keep - np.count_nonzero(mask)]] = True
    return np.flatnonzero(mask) if places is None else places[mask]
