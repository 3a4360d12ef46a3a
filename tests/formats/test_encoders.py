import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.sources.scan import extent
from tensorroll_cli.sources.tensor import widened

RANDOM = np.random.default_rng(7)
WEIGHTS = (RANDOM.standard_t(6, (37, 768)) * 0.05).astype(np.float32)
IMPORTANCE = RANDOM.lognormal(0, 1.5, 768).astype(np.float32)
BLOCK_FORMATS = [name for name, format in FORMATS.items() if format.block_size > 1]
PLAIN = CpuBackend("plain")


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


@pytest.mark.parametrize("importance", [None, IMPORTANCE])
def test_the_reported_loss_is_the_real_one_and_suits_the_width(backend, format, importance):
    encoded = backend.encode(WEIGHTS, format, importance)
    squares = (judged(encoded.blocks, format) - WEIGHTS) ** 2
    assert_allclose(encoded.losses, (squares * (1 if importance is None else importance)).sum(axis=1), rtol=1e-4)
    if importance is None:
        assert squares.sum() / (WEIGHTS**2).sum() <= max(8 * 4**-format.bits, 4e-6 * (format.name != "F32"))


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_the_search_beats_plain_rounding(name):
    plain = judged(gguf.quantize(WEIGHTS, gguf.GGMLQuantizationType[name]), FORMATS[name])
    assert error(WEIGHTS, FORMATS[name]).sum() < 0.93 * ((plain - WEIGHTS) ** 2).sum()


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_importance_moves_error_to_where_it_matters_less(name):
    weighted, unweighted = error(WEIGHTS, FORMATS[name], IMPORTANCE), error(WEIGHTS, FORMATS[name])
    assert (weighted * IMPORTANCE).sum() < 0.92 * (unweighted * IMPORTANCE).sum()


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
        found = CpuBackend(name).encode(arrange(values), format, importance)
        assert_array_equal(found.blocks, expected.blocks)
        assert_array_equal(found.losses, expected.losses)


@pytest.mark.parametrize("importance", [None, np.zeros(256, np.float32), np.eye(256, dtype=np.float32)[5] * 1e30])
def test_degenerate_blocks_stay_finite(backend, format, importance):
    constants = [np.full(256, value) for value in (0.0, -0.0, 0.37, -0.37, 1e-8, 1e-30, 1e-44)]
    rows = np.array([*constants, np.eye(256)[3], WEIGHTS[0, :256] * 1e-12, WEIGHTS[0, :256] + 5], np.float32)
    blocks = backend.encode(rows, format, importance).blocks
    assert_array_equal(blocks, PLAIN.encode(rows, format, importance).blocks)
    decoded = judged(blocks, format)
    assert np.isfinite(decoded).all() and not decoded[:2].any()
    assert_allclose(decoded[2:7], rows[2:7], rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_values_up_to_a_formats_limit_keep_its_accuracy(name):
    format = FORMATS[name]
    large = WEIGHTS / np.abs(WEIGHTS).max(axis=1, keepdims=True) * np.float32(format.largest)
    relative = error(WEIGHTS, format).sum() / (WEIGHTS**2).sum()
    assert error(large, format).sum() / (large.astype(np.float64) ** 2).sum() < 1.1 * relative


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
    found = extent(narrow(values))
    assert (found.largest, found.non_finite, found.zeros) == (96, 3, 199_998)


def test_the_native_module_refuses_buffers_of_the_wrong_size():
    with pytest.raises(ValueError, match="whole blocks"):
        PLAIN.encode(WEIGHTS[:, :40], FORMATS["Q4_0"])
    with pytest.raises(ValueError, match="one item a column"):
        PLAIN.encode(WEIGHTS, FORMATS["Q4_0"], IMPORTANCE[:32])
