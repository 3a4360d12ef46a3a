import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import ROOT, call
from test_encoders import BLOCK_FORMATS, judged

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.group import group_format
from tensorroll_cli.formats.hessian import Hessian, factorize
from tensorroll_cli.formats.low_rank import LowRank, whole

RANDOM = np.random.default_rng(11)
WEIGHTS = RANDOM.normal(0, 0.05, (19, 512)).astype(np.float32)
MIXING = RANDOM.normal(size=(512, 512)) / np.arange(1, 513) ** 0.7 * RANDOM.lognormal(0, 0.5, (512, 1))
HESSIAN = (MIXING @ MIXING.T).astype(np.float32)
FACTOR = factorize(HESSIAN, 0.01)
DAMPED = HESSIAN + np.diag(FACTOR.diagonal - HESSIAN.diagonal())


def row_losses(encoded, format):
    errors = judged(encoded.blocks, format).astype(np.float64) - WEIGHTS
    return ((errors @ DAMPED) * errors).sum(axis=1)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_feedback_beats_importance_and_reports_its_real_loss(name):
    format = FORMATS[name]
    encoded = CpuBackend().encode(WEIGHTS, format, FACTOR)
    assert_allclose(encoded.losses, row_losses(encoded, format), rtol=2e-3)
    assert encoded.losses.sum() < 0.3 * row_losses(CpuBackend().encode(WEIGHTS, format, FACTOR.diagonal), format).sum()


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_degenerate_rows_stay_finite(name):
    rows = np.array([np.zeros(512), np.full(512, 0.37), np.full(512, -1e-30), np.eye(512)[300]], np.float32)
    decoded = judged(CpuBackend().encode(rows, FORMATS[name], FACTOR).blocks, FORMATS[name])
    # Neither a constant run nor a lone value need be near a codeword, and FP4's scales are coarse.
    assert_allclose(decoded, rows, atol=0.05 if FORMATS[name].packed_gemm else 0.8)
    assert not decoded[0].any()


def low_rank(columns, rank):
    random = np.random.default_rng(rank)
    vectors = random.normal(size=(columns, rank)) / np.arange(1, rank + 1) * random.lognormal(0, 1, (columns, 1))
    return LowRank((1.02 * np.square(vectors).sum(1)).astype(np.float32), vectors.astype(np.float32))


@pytest.mark.parametrize(("columns", "rank", "group"), [(1056, 40, None), (576, 3, 128), (64, 8, None), (512, 8, 128)])
def test_a_low_rank_factor_is_the_whole_one(columns, rank, group):
    hessian = low_rank(columns, rank)
    ours, dense = (factorize(given, 0.1, group=group) for given in (hessian, whole(hessian)))
    upper, strip = np.hstack(ours.vectors) @ np.hstack(ours.gains), ours.panels.shape[1]
    for first in range(0, columns, strip):
        upper[first:, first : first + strip] = 0
        block = np.hstack(ours.panels[first // 8 : (first + strip) // 8])
        upper[first : first + strip, first : first + strip] = block[: block.shape[1]]
    assert_array_equal(ours.order, dense.order)
    assert_allclose(upper, np.hstack(dense.panels), rtol=2e-3, atol=2e-3)
    assert_allclose(ours.pivots * ours.scale, dense.pivots * dense.scale, rtol=2e-3)


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "IQ4_NL", "INT4:128", "INT4:channel"])
def test_feedback_through_a_low_rank_factor_reports_its_real_loss(name):
    hessian, values, backend = low_rank(1280, 20), np.resize(WEIGHTS, (19, 1280)), CpuBackend()
    format = FORMATS.get(name) or group_format(name, 1280, "BF16")
    factor, dense = (factorize(given, 0.1, group=format.ordered_in) for given in (hessian, whole(hessian)))
    encoded = backend.encode(values, format, factor)
    errors, damped = format.decode(backend, encoded.blocks) - values, whole(LowRank(factor.diagonal, hessian.vectors))
    assert_allclose(encoded.losses, ((errors @ damped) * errors).sum(1), rtol=5e-3)
    assert encoded.losses.sum() == pytest.approx(backend.losses(values, [format], dense).sum(), 0.02)


def test_a_hessian_that_is_not_positive_gets_more_damping():
    assert factorize(np.ones((64, 64), np.float32), 0.01).extra_damping == 1
    assert factorize(1.2 - 0.2 * np.eye(64, dtype=np.float32), 0.01).extra_damping == 10
    assert factorize(1e6 - (1e6 - 1) * np.eye(64, dtype=np.float32), 0.01) is None


@pytest.mark.parametrize("width", [1, 4, 8])
@pytest.mark.parametrize("reorder", [False, True])
def test_the_factor_multiplies_back_to_the_hessian(width, reorder):
    factor = factorize(HESSIAN, 0.01, width=width, reorder=reorder)
    steps = np.kron(np.eye(512 // width), np.ones((width, width))) > 0
    upper, pivots = np.hstack(factor.panels).astype(np.float64), np.zeros((512, 512))
    pivots[steps] = factor.pivots.ravel() * factor.scale
    assert_allclose(upper[steps | np.tri(512, dtype=bool)], np.eye(512)[steps | np.tri(512, dtype=bool)], atol=1e-6)
    assert_allclose(upper @ pivots @ upper.T, DAMPED[np.ix_(factor.order, factor.order)], atol=1e-5 * DAMPED.max())
    assert_allclose(factor.pivots_by_column[factor.order] * factor.scale, pivots.diagonal())
    assert_array_equal(factor.order % width, np.arange(512) % width)
    assert (np.diff(factor.order.reshape(-1, width)) == 1).all() and (np.diff(factor.order) < 0).any() == reorder


@pytest.mark.parametrize("matrix", [np.eye(12), np.zeros((16, 16)), np.ones((16, 16))])
def test_ragged_or_singular_hessians_have_no_strip_factor(matrix):
    assert Hessian(matrix.astype(np.float32)).strip_factor is None


def kalman_gains(diagonal, v, width):
    """For H = diagonal + V V', from the last step to the first."""
    gains, covariance = np.empty_like(v), np.eye(v.shape[1])
    for step in np.arange(len(v)).reshape(-1, width)[::-1]:
        seen = v[step] @ covariance
        gains[step] = np.linalg.solve(np.diag(diagonal[step]) + seen @ v[step].T, seen)
        covariance -= seen.T @ gains[step]
    return gains


@pytest.mark.parametrize("width", [4, 8])
def test_the_loop_takes_a_vector_step_and_a_low_rank_factor(tmp_path, width):
    random = np.random.default_rng(width)
    diagonal, v, values = random.uniform(0.1, 0.3, 96), random.normal(size=(96, 3)), random.normal(0, 4, (6, 96))
    hessian = np.diag(diagonal) + v @ v.T
    factor = factorize(hessian.astype(np.float32), 0, floor=0, width=width)
    order = factor.order
    arrays = factor.pivots, factor.panels, v[order], kalman_gains(diagonal[order], v[order], width), values
    given = order.tobytes() + b"".join(array.astype(np.float32).tobytes() for array in arrays)

    call(
        "g++", "-std=c++17", f"-DWIDTH={width}", ROOT / "tests/backends/native/vector_steps.cpp", "-o", tmp_path / "run"
    )
    output = subprocess.run(tmp_path / "run", input=given, capture_output=True, check=True).stdout
    dense, low_rank = np.frombuffer(output, np.float32).reshape(2, 6, 97)
    errors, losses = dense[:, np.argsort(order)], dense[:, -1] * factor.scale
    assert_allclose(np.cos(np.pi * (values - errors).reshape(-1, width).sum(1)), 1)  # Each step's sum is even.
    assert_allclose(losses, ((errors @ hessian) * errors).sum(1), rtol=1e-3)
    assert losses.mean() < 0.25 * np.trace(hessian) / 12  # A quarter of what rounding to any whole number would lose.
    assert_array_equal(low_rank[:, :-1], dense[:, :-1])
    assert_allclose(low_rank[:, -1], dense[:, -1], rtol=1e-4)
