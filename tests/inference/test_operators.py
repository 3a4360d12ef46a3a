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
from tensorroll_cli.formats import format_named
from tensorroll_cli.formats.forms import StorageForm
from tensorroll_cli.formats.forms.encoder import FormEncoder
from tensorroll_cli.inference.operators import OperatorBuilder
from tensorroll_cli.runtime.sizes import rounded


def leaf(format="TCQ4", **keys):
    return {"form": "leaf", "format": format, **keys}


def form(kind, *parts, **keys):
    return {"form": kind, "parts": list(parts), **keys}


def circuit(part, qubits=6):
    return form("circuit", part, n_qubits=qubits, angles=[0.3 + 0.2 * qubit for qubit in range(qubits)], entangled=True)


def balanced(part, **keys):
    return form("balanced", part, seed=5, **keys)


# Rounding errs by a step over the root of 12. Activations peak under 4 deviations, in 127 steps; levels under 4.5,
# in 100 or more.
ROUNDING = np.hypot(4 / 127, 4.5 / 100) / np.sqrt(12)
BY_COLUMNS = leaf(by_columns=True)
ROUTED = form("routed", leaf("TCQ5.5", by_columns=True), leaf("TCQ3"), leaf("INT4"), counts=[70, 101, 29])
CASES = {
    **{f"TCQ{bits}": (leaf(f"TCQ{bits}"), (70, 576)) for bits in (2, 3.125, 4.125, 4.25, 4.5, 5, 5.5, 6, 7.25, 7.5, 8)},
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


def product(operator, vectors, threads, exact=False):
    out = np.full((len(vectors), operator.rows), np.nan, np.float32)
    operator.multiply(vectors, out, threads, exact)
    return out


def assert_stands_for(operator, matrix):
    assert (operator.rows, operator.columns) == matrix.shape
    for facing, values in ((operator, matrix), (operator.transposed(), matrix.T)):
        for count, threads in ((0, 1), (1, 1), (1, 3), (2, 2), (5, 3), (147, 2)):
            vectors = normal(count, facing.columns, seed=count)
            wanted = vectors @ values.T
            assert_allclose(product(facing, vectors, threads, exact=True), wanted, atol=1e-3, equal_nan=False)
            error = np.linalg.norm(product(facing, vectors, threads) - wanted)
            assert error <= ROUNDING * np.linalg.norm(values) * np.sqrt(count)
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
    # A line takes 4 bytes more. There are up to 1,024 of them, and in all the experts up to twice as many.
    assert cut(slice(0, 1024), slice(0, 512)).bytes < 1.03 * len(part[2]) + 4 * 1024
    assert sum(expert.bytes for expert in experts) < 1.06 * len(part[2]) + 4 * 2048


def random_leaf(instruction_set, levels, run_bytes, shape, exact=False):
    """Any bytes are a trellis, even those that no encoder writes. Its lines are padded as columns are."""
    rows, columns = shape
    stride = rounded(columns, 32)
    runs = np.random.default_rng(0).integers(0, 256, (-(-rows * stride // 256), run_bytes), np.uint8)
    return _native.Operator.from_runs(instruction_set, np.float32(levels), runs, rows, columns, stride, exact)


def whole_levels(count):
    return np.rint(np.linspace(-127, 127, count))


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("shape", [(1, 32), (37, 90), (70, 608), (2100, 32)])
@pytest.mark.parametrize("bits", [2, 2.625, 3, 3.625, 4, 4.375, 5, 5.25, 6])
def test_whole_numbers_that_fit_bytes_are_multiplied_exactly(bits, shape, instruction_set):
    format = format_named(f"TCQ{bits}")
    described = instruction_set, whole_levels(format.level_count), format.run_bytes, shape
    in_bytes, in_floats = random_leaf(*described), random_leaf(*described, exact=True)
    for facing, reference in ((in_bytes, in_floats), (in_bytes.transposed(), in_floats.transposed())):
        for count in (1, 21):
            vectors = np.random.default_rng(count).integers(-127, 128, (count, facing.columns)).astype(np.float32)
            vectors[:, ::8] = -127  # so that each group's scale is 1
            wanted = product(reference, vectors, 1)
            assert_array_equal(product(facing, vectors, 3), wanted)
            # A quarter more is rounded away, which shows that the product is in bytes.
            assert_array_equal(product(facing, np.where(abs(vectors) < 127, vectors + 0.25, vectors), 1), wanted)


@pytest.mark.parametrize(
    ("levels", "run_bytes"),
    [
        pytest.param(whole_levels(256), 224, id="too many"),
        pytest.param(whole_levels(36), 136, id="too much room"),
        pytest.param(whole_levels(32), 256, id="too wide a fraction"),
        pytest.param(whole_levels(32) + 1, 128, id="not symmetric"),
        pytest.param(np.zeros(32), 128, id="zeros"),
        pytest.param(whole_levels(32) * np.inf, 128, id="infinite"),
        pytest.param(np.full(32, np.nan), 128, id="no numbers"),
    ],
)
def test_levels_that_do_not_suit_bytes_are_multiplied_in_floats(levels, run_bytes):
    described = _native.instruction_sets()[0], levels, run_bytes, (40, 64)
    given, wanted = (product(random_leaf(*described, exact), normal(1, 64), 1) for exact in (False, True))
    assert_array_equal(given, wanted)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("count", [1, 4])
def test_rounding_keeps_zeros_any_magnitude_and_what_is_no_number(count, instruction_set):
    operator = random_leaf(instruction_set, whole_levels(32), 128, (40, 64))
    for facing in (operator, operator.transposed()):
        vectors = normal(count, facing.columns)
        usual = product(facing, vectors, 1)
        for factor in (0, 2.0**-100, 2.0**100):
            assert_array_equal(product(facing, vectors * factor, 1), usual * factor)
        for spoiler in (np.nan, np.inf):
            vectors[0, 5] = spoiler
            spoilt = product(facing, vectors, 1)
            assert not np.isfinite(spoilt[0]).any()
            assert_array_equal(spoilt[1:], usual[1:])


def test_the_shares_of_threads_add_up_for_every_kind_of_operator():
    """The matrix is large enough for three threads, and each kind is a term of its own."""
    name, size = _native.instruction_sets()[0], 512
    places = np.random.default_rng(0).permutation(size).astype(np.int32)
    values = normal(size)
    part, _ = stored(balanced(circuit(BY_COLUMNS)), (size, size))
    terms = [
        cutter(part, name)(slice(0, size), slice(0, size)),
        _native.Operator.from_scales(name, values),
        _native.Operator.from_places(name, size, places),
        _native.Operator.from_entries(name, size, size, places, places[::-1].copy(), values),
        _native.Operator.from_gates(name, size, 3, normal(12), True),
        OperatorBuilder(CpuBackend(name)).of_values(normal(32, 32)).repeated(size // 32),
    ]
    whole = sum(terms[1:], terms[0])
    vector = normal(1, size)
    for facing in (whole, whole.transposed()):
        assert_allclose(product(facing, vector, 3, exact=True), product(facing, vector, 1, exact=True), atol=1e-3)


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
        _native.Operator.from_runs("plain", normal(32), np.zeros((1, 128), np.uint8), 9, 32, 32, False)
