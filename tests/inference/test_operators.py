"""Operators against the NumPy reader, which shares no code with them."""

import numpy as np
import pytest
import torch  # noqa: F401 (its threads do the shares)
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import TypeAdapter
from roll_reader import Stream
from rolls import normal

from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats.forms import StorageForm
from tensorroll_cli.formats.forms.encoder import FormEncoder
from tensorroll_cli.inference.operators import OperatorBuilder


def leaf(format="TCQ4", **keys):
    return {"form": "leaf", "format": format, **keys}


def form(kind, *parts, **keys):
    return {"form": kind, "parts": list(parts), **keys}


def circuit(part, qubits=6):
    return form("circuit", part, n_qubits=qubits, angles=[0.3 + 0.2 * qubit for qubit in range(qubits)], entangled=True)


def balanced(part, **keys):
    return form("balanced", part, seed=5, **keys)


BY_COLUMNS = leaf(by_columns=True)
ROUTED = form("routed", leaf("TCQ5.5", by_columns=True), leaf("TCQ3"), leaf("INT4"), counts=[70, 101, 29])
CASES = {
    **{f"TCQ{bits}": (leaf(f"TCQ{bits}"), (70, 576)) for bits in (2, 3.125, 4.125, 4.25, 5, 6, 7.25, 7.5, 8)},
    "by columns": (BY_COLUMNS, (203, 150)),
    "whole runs": (leaf(), (300, 768)),
    "whole runs by columns": (BY_COLUMNS, (760, 300)),
    "odd rows": (leaf(), (333, 77)),
    "one row": (leaf(), (1, 1000)),
    "one column": (leaf(), (1000, 1)),
    "one scale": (leaf("TCQ4:tensor"), (40, 96)),
    "block scales": (leaf("TCQ4:32"), (40, 96)),
    "no kernel": (leaf("Q8_0"), (41, 96)),
    "usual": (balanced(circuit(ROUTED)), (200, 576)),
    "transposed": (balanced(circuit(ROUTED), transposed=True), (768, 200)),
    "no turns": (form("circuit", leaf(), n_qubits=3, entangled=True), (50, 40)),
    "not entangled": (form("circuit", leaf(), n_qubits=8, angles=1.5, entangled=False), (20, 512)),
    "straddling blocks": (balanced(circuit(leaf())), (33, 100)),
    "haar": (balanced(form("haar", BY_COLUMNS, size=43, seed=3)), (64, 172)),
    "low rank": (form("sum", form("product", leaf("INT4"), leaf(), rank=5), balanced(leaf())), (90, 130)),
    "outliers": (form("sum", form("sparse", leaf("F16"), keep=40), leaf()), (90, 130)),
    "half pruned": (form("sparse", leaf(), keep=3000), (60, 100)),
    "zeros": (form("split", form("sparse", keep=0), leaf(), axis=0), (61, 100)),
    "halves": (form("split", form("split", leaf(), BY_COLUMNS, axis=0), leaf("F16"), axis=1), (61, 131)),
    "stack": (form("split", balanced(leaf()), form("split", leaf(), leaf(), axis=2), axis=1), (3, 41, 100)),
}


def stored(described, shape):
    """The form's part, and the matrix that the reader finds in it."""
    parsed = TypeAdapter(StorageForm).validate_python(described)
    data = FormEncoder(CpuBackend()).encode(parsed, normal(*shape) * np.linspace(0.5, 2, shape[-1], dtype="f4"))
    return (parsed, shape, data), Stream(data.tobytes()).read(described, shape).reshape(-1, shape[-1])


def cutter(part, instruction_set=None):
    return OperatorBuilder(CpuBackend(instruction_set)).of_boxes(part[1], [(None, part)])


def product(operator, vectors, threads):
    out = np.full((len(vectors), operator.rows), np.nan, np.float32)
    operator.multiply(vectors, out, threads)
    return out


def assert_stands_for(operator, matrix):
    assert (operator.rows, operator.columns) == matrix.shape
    for facing, values in ((operator, matrix), (operator.transposed(), matrix.T)):
        for count, threads in ((0, 1), (1, 1), (1, 3), (2, 2), (5, 3), (147, 2)):
            vectors = normal(count, facing.columns, seed=count)
            assert_allclose(product(facing, vectors, threads), vectors @ values.T, atol=1e-3, equal_nan=False)
        rows = np.array([len(values) - 1, 0, len(values) // 2])
        looked_up = np.full((3, facing.columns), np.nan, np.float32)
        facing.look_up(rows, looked_up, 2)
        assert_allclose(looked_up, values[rows], atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("case", CASES)
def test_a_form_and_a_window_of_it_multiply_as_their_values_do(case, instruction_set):
    part, matrix = stored(*CASES[case])
    cut = cutter(part, instruction_set)
    height, width = matrix.shape
    for rows in (slice(0, height), slice(2 * height // 5, height - height // 4)):
        for columns in (slice(0, width), slice(2 * width // 5, width - width // 4)):
            assert_stands_for(cut(rows, columns), matrix[rows, columns])


@pytest.mark.parametrize("transposed", [None, True])
@pytest.mark.parametrize("inner", [leaf(), BY_COLUMNS])
def test_a_matrix_and_its_experts_take_little_more_than_their_bytes(inner, transposed):
    part, _ = stored(balanced(circuit(inner), **({"transposed": True} if transposed else {})), (1024, 512))
    cut = cutter(part)
    experts = [cut(slice(start, start + 256), slice(0, 512)) for start in range(0, 1024, 256)]
    assert cut(slice(0, 1024), slice(0, 512)).bytes < 1.03 * len(part[2])
    assert sum(expert.bytes for expert in experts) < 1.06 * len(part[2])


def test_a_product_repeats_bit_for_bit():
    operator = cutter(stored(BY_COLUMNS, (760, 600))[0])(slice(0, 760), slice(0, 600))
    vector = normal(1, 600)
    first = product(operator, vector, 3)
    for _ in range(20):
        assert_array_equal(product(operator, vector, 3), first)


def test_wrong_sizes_are_refused():
    operator = cutter(stored(leaf(), (8, 32))[0])(slice(0, 8), slice(0, 32))
    with pytest.raises(ValueError, match="as long as"):
        product(operator, normal(1, 31), 1)
    with pytest.raises(ValueError, match="sizes differ"):
        operator @ operator
    with pytest.raises(ValueError, match="sizes differ"):
        operator + operator.transposed()
    for row in (-1, 8):
        with pytest.raises(IndexError):
            operator.look_up(np.array([row]), np.empty((1, 32), np.float32), 1)
    with pytest.raises(ValueError, match="every row"):
        _native.Operator.from_runs("plain", normal(32), np.zeros((1, 128), np.uint8), 9, 32, 32)
