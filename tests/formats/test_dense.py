"""The host's passes over matrices, on every instruction set and on ragged shapes, and decoding by windows."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from roll_reader import Stream
from rolls import normal

from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import dense
from tensorroll_cli.formats.forms import Balanced, Circuit, Haar, Leaf, Product, Routed, Sparse, Sum
from tensorroll_cli.formats.forms.encoder import FormEncoder


@pytest.fixture
def everywhere(monkeypatch):
    """The result, once every instruction set has given the same bits."""

    def result(call):
        results = []
        for name in _native.instruction_sets():
            monkeypatch.setattr(dense, "_FASTEST", name)
            results.append(call())
            assert_array_equal(results[-1], results[0])
        return results[0]

    return result


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (9, 30, 17), (259, 7, 49), (3, 1030, 100), (0, 3, 2), (2, 0, 3)])
def test_products(everywhere, m, k, n):
    left, right = normal(m, k), normal(k, n, seed=1)
    result = everywhere(lambda: dense.product(left, right))
    assert_allclose(result, left.astype(np.float64) @ right, atol=2e-4)
    assert_array_equal(everywhere(lambda: dense.product(np.asfortranarray(left), np.asfortranarray(right))), result)


@pytest.mark.parametrize("shape", [(2, 3), (65, 130), (300, 33), (3, 9000)])
def test_transposes_and_squares(everywhere, shape):
    for matrix in (normal(*shape), normal(*shape).T):
        weights, squares = np.abs(normal(matrix.shape[1], seed=1)), np.square(matrix, dtype=np.float64)
        assert_array_equal(everywhere(partial(dense.contiguous, matrix)), matrix)
        assert_allclose(everywhere(partial(dense.row_squares, matrix)), squares.sum(1), rtol=1e-5)
        assert_allclose(everywhere(partial(dense.row_squares, matrix, weights)), squares @ weights, rtol=1e-5)


@pytest.mark.parametrize(("ours", "theirs"), [(np.float16, torch.float16), (np.uint16, torch.bfloat16)])
def test_narrowing_rounds_as_torch_does_and_saturates(ours, theirs):
    values = np.append(
        normal(999) * np.float32(10) ** np.linspace(-9, 6, 999, dtype="f"), np.float32([3.4e38, -np.inf])
    )
    result = np.empty(len(values), ours)
    dense.narrow_into(values, result)
    expected = torch.from_numpy(values).clamp(torch.finfo(theirs).min, torch.finfo(theirs).max).to(theirs)
    assert_array_equal(result.view(np.int16), expected.view(torch.int16))


TCQ, INT = Leaf(format="TCQ4.5"), Leaf(format="INT3:7")
ROUTED = Routed(counts=(3, 30, 15), parts=(TCQ, INT, Leaf(format="Q4_0")))
FORMS = [
    Balanced(seed=1, parts=(Circuit(n_qubits=4, angles=1.0, entangled=True, parts=(ROUTED,)),)),
    Balanced(seed=1, transposed=True, parts=(Haar(size=16, seed=2, parts=(Leaf(format="TCQ7", by_columns=True),)),)),
    Sum(parts=(Product(rank=3, parts=(INT, INT)), Leaf(format="CB3:5x9"))),
    Sum(parts=(Sparse(keep=9, parts=(Leaf(format="BF16"),)), Sparse(keep=2000, parts=(TCQ,)))),
]


@pytest.mark.parametrize("form", FORMS)
def test_windows_change_nothing(form, monkeypatch):
    values, encoder = normal(48, 80), FormEncoder(CpuBackend())
    data = encoder.encode(form, values)
    whole = encoder.decode(form, values.shape, data)
    assert_allclose(whole, Stream(data).read(form.as_json(), values.shape), atol=1e-5)
    monkeypatch.setattr(dense, "_CACHED_VALUES", 400)
    assert_array_equal(encoder.encode(form, values), data)
    assert_array_equal(encoder.decode(form, values.shape, data), whole)


@pytest.mark.parametrize("every", [1, 61])
def test_a_sparse_form_keeps_the_greatest_whatever_a_sample_shows(every):
    values, encoder, form = normal(20_000), FormEncoder(CpuBackend()), Sparse(keep=50, parts=(Leaf(format="F32"),))
    values[::every] *= 100
    result = encoder.decode(form, values.shape, encoder.encode(form, values))
    assert_array_equal(np.flatnonzero(result), np.sort(np.argsort(-np.abs(values))[:50]))
