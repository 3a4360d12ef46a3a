"""The container's formats, scale layouts and seeded generators."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from roll_reader import Stream

import tensorroll_cli as tensorroll
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import format_named
from tensorroll_cli.formats.codebook.levels import e4m3
from tensorroll_cli.formats.codebook.scales import ScaleLayout
from tensorroll_cli.formats.forms import Leaf, seeded
from tensorroll_cli.formats.forms.encoder import FormEncoder
from tensorroll_cli.formats.hessian import Hessian
from tensorroll_cli.formats.metric import ErrorMetric
from tensorroll_cli.runtime.errors import InputError

ENCODER, RANDOM = FormEncoder(CpuBackend()), np.random.default_rng(0)
GAUSSIAN = RANDOM.normal(size=(256, 512)).astype(np.float32)
NAMES = [*(f"INT{bits}" for bits in range(2, 9)), "CB2", "CB5", "FP8", "TCQ2", "TCQ3.375", "TCQ6", "TCQ8"]


def round_trip(values, name, metric=None):
    leaf = Leaf(format=name, by_columns=True if metric else None)
    return ENCODER.decode(leaf, values.shape, ENCODER.encode(leaf, values, metric or ErrorMetric()))


def error(values, name):
    return np.mean(np.square(round_trip(values, name) - values))


@pytest.mark.parametrize(
    ("bits", "eight_states", "best_scalar"), [(3, 0.0233, 0.0344), (4, 0.0062, 0.0094), (5, 0.00162, 0.0026)]
)
def test_errors_on_gaussians_are_the_known_ones(bits, eight_states, best_scalar):
    assert 4.0**-bits < error(GAUSSIAN, f"TCQ{bits}") < eight_states
    assert error(GAUSSIAN, f"CB{bits}:tensor") == pytest.approx(best_scalar, rel=0.12)


def test_each_bit_of_an_integer_quarters_its_error():
    errors = [error(GAUSSIAN, f"INT{bits}") for bits in range(2, 9)]
    assert errors[2] < 0.0085 and all(3 < ratio < 4.6 for ratio in np.divide(errors[:-1], errors[1:]))


def test_bytes_by_hand():
    data = ENCODER.encode(Leaf(format="INT3:tensor"), np.array([-4, 3, 0, 1], np.float32) / 4)
    assert data[:11].tobytes() == np.float32(0.5).tobytes() + bytes(
        [8, 0, 0, 0, 0b00_111_000, 0b0_100_101_1, 0b100_100_10]
    )


def test_fp8_is_torchs_e4m3():
    theirs = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    assert_array_equal(e4m3()[0], theirs.numpy())
    assert_array_equal(round_trip(theirs.numpy(), "FP8"), theirs.numpy())


@given(
    st.lists(st.integers(1, 37), max_size=3),
    st.sampled_from(NAMES),
    st.sampled_from(["", ":tensor", ":channel", ":7", ":1x32", ":128x128", ":1x4x3x3"]),
    st.sampled_from([None, True]),
    st.sampled_from([0, 1e-42, 1e-20, 1, 1e12]),
)
def test_any_shape_and_layout_is_as_specified(shape, name, layout, by_columns, size):
    leaf, values = Leaf(format=name + layout, by_columns=by_columns), np.resize(GAUSSIAN, shape) * np.float32(size)
    values = np.asarray(values)
    data = ENCODER.encode(leaf, values)
    decoded = ENCODER.decode(leaf, values.shape, data)
    assert len(data) == leaf.bytes_of(values.shape) and np.isfinite(decoded).all()
    assert_allclose(decoded, Stream(data).read(leaf.as_json(), shape), rtol=1e-6, atol=1e-44)
    if size >= 1 and values.size > 50:
        assert np.square((decoded - values) / size).mean() < 0.3


def test_a_layout_with_ragged_edges():
    layout = ScaleLayout((2, 6, 3, 4), (1, 4, 3, 3))
    scales = np.broadcast_to(layout.spread(np.arange(8.0)), layout.shape)
    assert layout.grid == (2, 2, 1, 2) and scales[1, 5, 2, 3] == 7 and scales[0, 4, 0, 2] == 2
    assert_array_equal(scales[:, ::4, ::3, ::3].ravel(), range(8))
    assert_array_equal(layout.blocks(np.ones(layout.shape), 0, 32).sum(1), [36, 12, 18, 6] * 2)
    assert_array_equal(layout.sizes().ravel(), [36, 12, 18, 6] * 2)


@pytest.mark.parametrize("name", ["TCQ4", "INT4"])
def test_feedback_between_strips_gains_what_the_pivots_promise(name):
    inputs = RANDOM.normal(size=(512, 40)) @ RANDOM.normal(size=(40, 900)) + RANDOM.normal(size=(512, 900))
    hessian = Hessian(np.cov(inputs).astype(np.float32))
    metric = ErrorMetric(1.0, hessian)
    plain, fed = (
        metric.row_losses(round_trip(GAUSSIAN, name, weighing) - GAUSSIAN).sum() for weighing in (None, metric)
    )
    assert hessian.strip_factor.mean_pivot < 0.2 * hessian.level
    assert fed / plain == pytest.approx(hessian.strip_factor.mean_pivot / hessian.level, rel=0.25)


def test_a_seed_means_the_same_for_good():
    # SplitMix64's published first outputs.
    assert seeded.words(1234567, 3).tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert_allclose(
        seeded.haar_matrix(7, 3),
        [[0.90361, -0.318208, 0.286763], [-0.384359, -0.897833, 0.214856], [0.189096, -0.304366, -0.933597]],
        atol=1e-6,
    )
    q = seeded.haar_matrix(1, 64)
    assert_allclose(q @ q.T, np.eye(64), atol=1e-6)
    # Without the fixed signs, QR's first entry has always the same sign.
    assert abs(np.mean([seeded.haar_matrix(seed, 4)[0, 0] for seed in range(400)])) < 3 * 0.5 / math.sqrt(400)


def test_names():
    assert [format_named(name).name for name in (" int4:32", "fp8_e4m3:128X128", "tcq4.50")] == [
        "INT4",
        "FP8:128x128",
        "TCQ4.5",
    ]
    for name in ("INT9", "INT1", "TCQ4.1", "FP4", "CB4:0", "INT4:row"):
        with pytest.raises(InputError, match=name):
            format_named(name)


@pytest.mark.parametrize("size", [1e-44, 1e-41, 1e-38, 1e-37, 1e-35])
@pytest.mark.parametrize("budget", [{"type": "TCQ2"}, {"bits": 4}])
def test_tiny_values_come_back_no_worse_than_zeros(size, budget):
    values = (np.random.default_rng(0).standard_normal((32, 512)) * size).astype(np.float32)
    restored = tensorroll.TensorRoll(values).apply(tensorroll.Budget(**budget)).astype(np.float64)
    assert np.square(restored - values).sum() <= np.square(values, dtype=np.float64).sum() * (
        1 if size < 1e-36 else 0.1
    )
