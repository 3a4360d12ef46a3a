import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from outside import ggml_blocks

from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.sources.scan import extent
from tensorroll_cli.sources.tensor import widened

RANDOM = np.random.default_rng(7)
WEIGHTS = (RANDOM.standard_t(6, (37, 768)) * 0.05).astype(np.float32)
IMPORTANCE = RANDOM.lognormal(0, 1.5, 768).astype(np.float32)
EVEN = np.ones(768, np.float32)  # ggml will not encode most IQ formats without an importance.
TERNARY = ["TQ1_0", "TQ2_0"]
LATTICES = [name for name, format in FORMATS.items() if format.coding == "codewords"]
BLOCK_FORMATS = [name for name, format in FORMATS.items() if format.block_size > 1 and name not in TERNARY]
PLAIN = CpuBackend("plain")

# Both tables hold what is measured on WEIGHTS, without and with IMPORTANCE. Our bytes are the same on every processor;
# the margin is for the tables' rounding, and for ggml's search, which varies a little with its compiler.
MARGIN = 1.005
RELATIVE_ERRORS = {
    "IQ1_S": (2.461e-1, 1.378e-1),
    "TQ1_0": (6.430e-1, 5.682e-1),
    "IQ1_M": (1.989e-1, 9.143e-2),
    "IQ2_XXS": (1.219e-1, 5.579e-2),
    "TQ2_0": (6.430e-1, 5.682e-1),
    "IQ2_XS": (8.968e-2, 4.088e-2),
    "IQ2_S": (7.102e-2, 3.810e-2),
    "IQ3_XXS": (3.550e-2, 1.401e-2),
    "IQ3_S": (2.071e-2, 1.014e-2),
    "MXFP4": (1.456e-2, 1.342e-2),
    "NVFP4": (6.776e-3, 3.873e-3),
    "Q2_K": (8.076e-2, 3.754e-2),
    "Q3_K": (2.698e-2, 1.650e-2),
    "IQ4_XS": (7.115e-3, 4.107e-3),
    "Q4_K": (6.429e-3, 3.475e-3),
    "IQ4_NL": (6.998e-3, 4.008e-3),
    "Q4_0": (9.891e-3, 6.544e-3),
    "Q4_1": (6.269e-3, 3.334e-3),
    "Q5_K": (1.601e-3, 9.308e-4),
    "Q5_0": (2.445e-3, 1.674e-3),
    "Q5_1": (1.472e-3, 7.867e-4),
    "Q6_K": (3.970e-4, 2.468e-4),
    "Q8_0": (3.798e-5, 2.596e-5),
    "F16": (4.289e-8, 4.568e-8),
    "BF16": (2.775e-6, 2.743e-6),
    "F32": (0, 0),
}
SHARES_OF_GGMLS_ERROR = {
    "IQ1_S": (0.832, 0.854),
    "IQ1_M": (0.848, 0.822),
    "IQ2_XXS": (0.868, 0.754),
    "IQ2_XS": (0.873, 0.736),
    "IQ2_S": (0.902, 0.795),
    "IQ3_XXS": (0.944, 0.844),
    "IQ3_S": (0.901, 0.802),
    "MXFP4": (0.948, 0.871),
    "NVFP4": (0.785, 0.483),
    "Q2_K": (0.737, 0.904),
    "Q3_K": (0.902, 0.976),
    "IQ4_XS": (0.924, 0.872),
    "Q4_K": (0.959, 0.958),
    "IQ4_NL": (0.922, 0.887),
    "Q4_0": (0.907, 0.952),
    "Q4_1": (0.791, 0.989),
    "Q5_K": (0.934, 0.895),
    "Q5_0": (0.908, 0.954),
    "Q5_1": (0.798, 0.986),
    "Q6_K": (0.901, 0.916),
    "Q8_0": (0.877, 0.645),
}
with_and_without_importance = pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["plain", "weighted"])


@pytest.fixture(params=_native.instruction_sets())
def backend(request):
    return CpuBackend(request.param)


@pytest.fixture(params=FORMATS)
def format(request):
    return FORMATS[request.param]


def judged(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.name])


def error(values, format, importance=None):
    return (judged(CpuBackend().encode(values, format, importance).blocks, format).astype(np.float64) - values) ** 2


def weighted_squares(values, importance):
    """Of each row."""
    return (values.astype(np.float64) ** 2 * (1 if importance is None else importance)).sum(axis=1)


def as_bf16(values):
    return torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()


def test_the_table_agrees_with_the_gguf_package(format):
    kind = gguf.GGMLQuantizationType[format.name]
    assert (format.ggml_type, (format.block_size, format.block_bytes)) == (kind, gguf.GGML_QUANT_SIZES[kind])
    assert format.name in gguf.LlamaFileType(format.file_type).name


def test_q4_0_bytes_by_hand(backend):
    levels = np.array([[*range(-8, 8), *range(7, -9, -1)]], np.float32)
    assert (
        backend.encode(levels / 2, FORMATS["Q4_0"]).blocks.tobytes().hex()
        == "0038" + "f0e1d2c3b4a5968778695a4b3c2d1e0f"
    )


@with_and_without_importance
def test_the_reported_loss_is_the_real_one_and_no_more_than_measured(backend, format, importance):
    encoded = backend.encode(WEIGHTS, format, importance)
    losses = weighted_squares(judged(encoded.blocks, format) - WEIGHTS, importance)
    assert_allclose(encoded.losses, losses, rtol=1e-4)
    relative = losses.sum() / weighted_squares(WEIGHTS, importance).sum()
    assert relative <= MARGIN * RELATIVE_ERRORS[format.name][importance is not None]


@with_and_without_importance
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_the_error_is_below_ggmls(name, importance):
    format = FORMATS[name]
    ours, theirs = (
        weighted_squares(judged(blocks, format) - WEIGHTS, importance).sum()
        for blocks in (
            CpuBackend().encode(WEIGHTS, format, importance).blocks,
            ggml_blocks(WEIGHTS, format, EVEN if importance is None and format.coding == "codewords" else importance),
        )
    )
    assert ours / theirs < MARGIN * SHARES_OF_GGMLS_ERROR[name][importance is not None] < 1


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_the_search_beats_plain_rounding(name):
    plain = judged(gguf.quantize(WEIGHTS, gguf.GGMLQuantizationType[name]), FORMATS[name])
    assert (
        error(WEIGHTS, FORMATS[name]).sum() < MARGIN * SHARES_OF_GGMLS_ERROR[name][0] * ((plain - WEIGHTS) ** 2).sum()
    )


@pytest.mark.parametrize("name", [name for name in BLOCK_FORMATS if name != "MXFP4"])  # Its scales lie too far apart.
def test_importance_moves_error_to_where_it_matters_less(name):
    weighted, unweighted = error(WEIGHTS, FORMATS[name], IMPORTANCE), error(WEIGHTS, FORMATS[name])
    assert (weighted * IMPORTANCE).sum() < 0.75 * (unweighted * IMPORTANCE).sum()


@given(
    st.sampled_from(list(FORMATS.values())),
    st.integers(1, 37),
    st.integers(1, 3),
    st.sampled_from([np.asarray, np.float16, as_bf16]),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, lambda values: values.repeat(2, axis=1)[:, ::2]]),
    st.booleans(),
)
def test_bytes_depend_on_values_alone(format, rows, blocks, narrow, arrange, weighted):
    columns = blocks * format.block_size
    values, importance = narrow(WEIGHTS[:rows, :columns].copy()), IMPORTANCE[:columns] if weighted else None
    expected = PLAIN.encode(widened(values), format, importance)
    for name in _native.instruction_sets():
        actual = CpuBackend(name).encode(arrange(values), format, importance)
        assert_array_equal(actual.blocks, expected.blocks)
        assert_array_equal(actual.losses, expected.losses)


@pytest.mark.parametrize("importance", [None, np.zeros(256, np.float32), np.eye(256, dtype=np.float32)[5] * 1e30])
def test_degenerate_blocks_stay_finite(backend, format, importance):
    constants = [np.full(256, value) for value in (0.0, -0.0, 0.37, -0.37, 1e-8, 1e-30, 1e-44)]
    rows = np.array([*constants, np.eye(256)[3], WEIGHTS[0, :256] * 1e-12, WEIGHTS[0, :256] + 5], np.float32)
    blocks = backend.encode(rows, format, importance).blocks
    assert_array_equal(blocks, PLAIN.encode(rows, format, importance).blocks)
    decoded = judged(blocks, format)
    assert np.isfinite(decoded).all() and not decoded[:2].any()
    # A constant run need not be near a codeword, and FP4's scales are coarse.
    coarse = format.block_size > 1 and not format.packed_gemm
    assert_allclose(decoded[2:7], rows[2:7], rtol=0.9 if coarse else 0.02, atol=1e-6)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_values_up_to_a_formats_limit_keep_its_accuracy(name):
    format = FORMATS[name]
    large = WEIGHTS / np.abs(WEIGHTS).max(axis=1, keepdims=True) * np.float32(format.largest)
    relative = error(WEIGHTS, format).sum() / (WEIGHTS**2).sum()
    assert error(large, format).sum() / (large.astype(np.float64) ** 2).sum() < relative


def test_half_precisions_round_as_numpy_and_torch_do(backend):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.stack([values, -values])
    assert_array_equal(backend.encode(values, FORMATS["F16"]).blocks, values.astype(np.float16).view(np.uint8))
    assert_array_equal(backend.encode(values, FORMATS["BF16"]).blocks, as_bf16(values).view(np.uint8))


@pytest.mark.parametrize("narrow", [np.asarray, np.float16, as_bf16])
def test_the_scan_counts(narrow):
    values = np.zeros(200_003, np.float32)
    values[[5, 9, 70_000, 150_000, -1]] = np.nan, -np.inf, -96, np.inf, 0.5
    actual = extent(narrow(values))
    assert (actual.largest, actual.non_finite, actual.zeros) == (96, 3, 199_998)


def test_the_native_module_refuses_buffers_of_the_wrong_size():
    with pytest.raises(ValueError, match="whole blocks"):
        PLAIN.encode(WEIGHTS[:, :40], FORMATS["Q4_0"])
    with pytest.raises(ValueError, match="one item a column"):
        PLAIN.encode(WEIGHTS, FORMATS["Q4_0"], IMPORTANCE[:32])
