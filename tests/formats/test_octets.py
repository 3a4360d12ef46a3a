"""The IQ, FP4 and ternary formats. test_encoders.py holds them to what every format must do."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_encoders import IMPORTANCE, LATTICES, TERNARY, WEIGHTS, judged

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.block import is_ternary
from tensorroll_cli.formats.hessian import factorize
from tensorroll_cli.targets.substitutes import nearest_block_format

CPU = CpuBackend()
TRITS = np.random.default_rng(2).integers(-1, 2, (19, 512)).astype(np.float32)


@pytest.mark.parametrize("name", LATTICES)
def test_no_other_codeword_is_nearer(name):
    """At the step and with the signs that were stored, by trying all of the `gguf` package's."""
    format, kind = FORMATS[name], getattr(gguf.quants, name)
    kind.init_grid()
    grid, values = kind.grid.reshape(kind.grid_shape), WEIGHTS[:2, :256]
    # A factor of a diagonal Hessian feeds nothing back, and the unit is then not fitted again afterwards.
    factor = factorize(np.diag(IMPORTANCE[:256]), 0.01)
    decoded = judged(CPU.encode(values, format, factor).blocks, format)
    runs = (array.reshape(-1, grid.shape[1]) for array in (values, decoded, np.tile(factor.diagonal, 2)))
    for wanted, chosen, weights in zip(*runs, strict=True):
        candidates = [grid + 0.125, grid - 0.125] if name.startswith("IQ1") else [grid * np.sign(chosen)]
        # Several codewords may be multiples of one another, so any step that gives these values will do.
        least = max(
            (np.square(step * words - wanted) @ weights).min()
            for words in candidates
            for step in chosen[0] / words[np.ptp(chosen / words, axis=1) < 1e-5 * np.abs(chosen / words).max(1), 0]
            if step > 0
        )
        assert np.square(chosen - wanted) @ weights <= least * 1.001


@pytest.mark.parametrize("name", TERNARY)
@pytest.mark.parametrize("guided", [False, True])
def test_ternary_weights_get_the_gguf_packages_bytes(name, guided):
    values = TRITS * np.float32([0.25, 0.046875]).repeat(256)
    values[3] = 0
    factor = factorize(np.cov(WEIGHTS[:, :512].T).astype(np.float32), 0.1) if guided else None
    encoded = CPU.encode(values, FORMATS[name], factor)
    assert_array_equal(encoded.blocks, gguf.quantize(values, gguf.GGMLQuantizationType[name]))
    assert not encoded.losses.any()


def test_what_counts_as_ternary():
    assert is_ternary(TRITS * np.float32([0.3, 7]).repeat(256)) and is_ternary(np.abs(TRITS).astype(np.float16))
    nearly = TRITS.copy()
    nearly[-1, -1] = 0.5
    assert not any(map(is_ternary, (nearly, TRITS * 0, TRITS[:, :255], WEIGHTS)))


@pytest.mark.parametrize(("name", "step"), [("MXFP4", 2.0**-9), ("NVFP4", 0.171875)])
def test_four_bit_floats_are_kept_exactly(name, step):
    levels = np.random.default_rng(0).permuted(np.tile(gguf.quants.MXFP4.kvalues, (8, 1)), axis=1).reshape(2, 64)
    values = (levels * step).astype(np.float32)
    assert_allclose(judged(CPU.encode(values, FORMATS[name]).blocks, FORMATS[name]), values, rtol=0)


def test_mxfp4_bytes_by_hand():
    levels = np.array([[0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6, -4, -3, -2, -1.5, -1, -0.5, 0] * 2], np.float32)
    assert CPU.encode(levels / 4, FORMATS["MXFP4"]).blocks.tobytes().hex() == "7d" + "f0e1d2c3b4a59607" * 2


@pytest.mark.parametrize("wanted", ["IQ1_S", "Q2_K", "IQ4_XS", "Q4_K"])
def test_only_the_usual_formats_stand_in_for_another(wanted):
    assert nearest_block_format(FORMATS[wanted], 576, 1).name == "IQ4_NL"
