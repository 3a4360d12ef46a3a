import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_encoders import BLOCK_FORMATS, judged

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.hessian import factorize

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
    assert_allclose(decoded, rows, atol=0.05)
    assert not decoded[0].any()


def test_a_hessian_that_is_not_positive_gets_more_damping():
    assert factorize(np.ones((64, 64), np.float32), 0.01).extra_damping == 1
    assert factorize(1.2 - 0.2 * np.eye(64, dtype=np.float32), 0.01).extra_damping == 10
    assert factorize(1e6 - (1e6 - 1) * np.eye(64, dtype=np.float32), 0.01) is None
