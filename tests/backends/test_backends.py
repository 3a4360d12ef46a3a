"""The one suite for every back end. cuda is a GPU where there is one; test_cuda_host.py runs it on a stand-in."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import SIMULATORS
from roll_reader import unitary
from safetensors.numpy import save_file

import tensorroll_cli as tensorroll
from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.backends.cuda import device, lane
from tensorroll_cli.backends.cuda.backend import CudaBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.forms import OPEN, Circuit, Leaf
from tensorroll_cli.formats.forms.encoder import FormEncoder
from tensorroll_cli.formats.group import group_format
from tensorroll_cli.formats.hessian import Factor, Hessian, factorize
from tensorroll_cli.formats.kernels import Gates
from tensorroll_cli.formats.low_rank import LowRank
from tensorroll_cli.formats.metric import ErrorMetric
from tensorroll_cli.runtime.errors import UnavailableError
from tensorroll_cli.sources import scan

RANDOM = np.random.default_rng(5)
WEIGHTS = (RANDOM.standard_t(6, (19, 1536)) * 0.05).astype(np.float32)
WEIGHTS[4], WEIGHTS[5], WEIGHTS[6] = 0, 0.37, WEIGHTS[6] * 1e-25
ACTIVATIONS = RANDOM.normal(size=(7, 1536)).astype(np.float32)
IMPORTANCE = RANDOM.lognormal(0, 1.5, 1536).astype(np.float32)
FACTOR = factorize(np.cov(RANDOM.normal(size=(512, 600)) + RANDOM.normal(size=600)).astype(np.float32), 0.1)
BLOCK_FORMATS = [format for format in FORMATS.values() if format.block_size > 1]
PLAIN, Q4_K, INT4 = CpuBackend("plain"), FORMATS["Q4_K"], group_format("INT4", 512, "BF16")

KERNEL_COUNTS = "round_run launches", "round_run blocks", "carry launches", "carry blocks"

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
block_formats = pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda format: format.name)


@pytest.fixture
def cuda():
    """New for each test, so that its buffers are no larger than the test needs."""
    try:
        backend = CudaBackend()
    except UnavailableError as error:
        (pytest.fail if os.environ.get("REQUIRE_CUDA") else pytest.skip)(f"no GPU: {', '.join(error.causes)}")
    if os.environ.get("STAND_IN"):  # It runs a team's members in turn, so most tests have teams of one or two.
        backend.gpu.threads = 10
    return backend


@pytest.fixture(params=[*_native.instruction_sets(), "cuda"])
def backend(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else CpuBackend(request.param)


@pytest.fixture
def counters(cuda):
    if not os.environ.get("STAND_IN"):
        pytest.skip("only the stand-in counts launches and memory")
    driver = ctypes.CDLL("libcuda.so.1")
    driver.stand_in_reset()
    driver.stand_in_count.restype = ctypes.c_size_t
    return lambda name: driver.stand_in_count(name.encode())


@pytest.fixture
def h100(counters, monkeypatch):
    """The stand-in with that card's size, counting work but not doing it."""
    monkeypatch.setenv("STAND_IN_DRY_AFTER_LAUNCHES", "0")
    with np.errstate(all="ignore"):
        yield CudaBackend()


def judged(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.name])


def assert_as_plain(backend, values, format, importance=None):
    expected, found = PLAIN.encode(values, format, importance), backend.encode(values, format, importance)
    assert_array_equal(found.blocks, expected.blocks)
    assert_array_equal(found.losses, expected.losses)
    assert_array_equal(backend.losses(values, [format], importance), [expected.losses])


def assert_product(found, activations, weights):
    exact, scale = activations.astype(np.float64) @ weights, np.abs(activations) @ np.abs(weights)
    assert found.shape == exact.shape and np.all(np.abs(found - exact) <= 1e-5 * scale)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("INT4", "F16"),
        ("INT4:channel", "BF16"),
        ("INT8:128", "BF16"),
        ("FP8", "F16"),
        ("FP8", "none"),
        ("INT3", "BF16"),
        ("AFFINE2:32", "F16"),
        ("AFFINE5", "BF16"),
    ],
)
def test_group_formats_give_the_scalar_kernels_bytes(backend, name, dtype):
    values, format = WEIGHTS[:, :256], group_format(name, 256, dtype)
    assert_as_plain(backend, np.asfortranarray(values.astype(np.float16)), format)
    assert_as_plain(backend, values[:3], format, IMPORTANCE[:256])
    hessian = (ACTIVATIONS.T @ ACTIVATIONS)[:256, :256]
    assert_as_plain(backend, values, format, factorize(hessian, 0.1, group=format.ordered_in))


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL", "INT4:64", "INT4:channel", "AFFINE3:128"])
def test_a_low_rank_factor_gives_the_scalar_kernels_bytes(backend, name):
    format, values = FORMATS.get(name) or group_format(name, 768, "BF16"), np.resize(WEIGHTS, (18, 768))
    vectors = np.random.default_rng(0).normal(size=(768, 12)).astype(np.float32)
    factor = factorize(LowRank(np.square(vectors).sum(1), vectors), 0.1, group=format.ordered_in)
    assert_as_plain(backend, values, format, factor)


@every_format
def test_any_dtype_layout_and_shape_gives_the_scalar_kernels_bytes(backend, format):
    columns = 3 * format.block_size if format.block_size > 1 else 77
    values, importance = WEIGHTS[:, :columns], IMPORTANCE[:columns]
    brain_floats = (values.view(np.uint32) >> 16).astype(np.uint16)
    assert_as_plain(backend, values, format)
    assert_as_plain(backend, values[:1, : format.block_size].astype(np.float16), format)
    assert_as_plain(backend, brain_floats[::-1], format, importance)
    assert_as_plain(backend, np.asfortranarray(values.astype(np.float16))[2:9], format, importance)
    assert_as_plain(backend, values[:0], format)


@block_formats
def test_error_feedback_gives_the_scalar_kernels_bytes(backend, format):
    assert_as_plain(backend, WEIGHTS[2:7, :512], format, FACTOR)


@every_format
def test_any_bytes_decode_as_the_gguf_package_decodes_them(backend, format):
    blocks = np.random.default_rng(1).integers(0, 256, (61, 7 * format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        assert_array_equal(backend.decode(blocks, format), judged(blocks, format))


@pytest.mark.parametrize("format", [one for one in BLOCK_FORMATS if one.packed_gemm], ids=lambda format: format.name)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 19, 1536), (7, 1, 512), (4, 18, 1024)])
def test_packed_products(backend, format, m, n, k):
    blocks, activations = PLAIN.encode(WEIGHTS[:n, :k], format).blocks, ACTIVATIONS[:m, :k]
    assert_product(backend.multiply_packed(activations, blocks, format), activations, judged(blocks, format).T)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (7, 19, 131), (5, 0, 3), (2, 3, 0)])
def test_dense_products(backend, m, n, k):
    activations, weights = ACTIVATIONS[:m, :k], WEIGHTS[:n, :k].T
    assert_product(backend.multiply(activations, weights), activations, weights)


def test_threads_get_their_own_results(backend):
    def check(number):
        values = WEIGHTS[number % 7 : number % 7 + number % 5 + 1, : 256 * (1 + number % 3)]
        assert_as_plain(backend, values, (Q4_K, FORMATS["Q8_0"])[number % 2], IMPORTANCE[: values.shape[1]])

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(check, range(40)))


def test_cuda_in_windows_smaller_than_a_row(cuda, monkeypatch):
    monkeypatch.setattr(device, "WINDOW", 1024)
    monkeypatch.setattr(lane, "STAGING_BYTES", 700)
    expected, found = PLAIN.encode(WEIGHTS, Q4_K, IMPORTANCE), cuda.encode(WEIGHTS, Q4_K, IMPORTANCE)
    assert_array_equal(found.blocks, expected.blocks)
    assert_allclose(found.losses, expected.losses, rtol=1e-6)
    assert_as_plain(cuda, np.asfortranarray(WEIGHTS[:5, :512]), Q4_K, FACTOR)
    decoded = judged(expected.blocks, Q4_K)
    assert_array_equal(cuda.decode(expected.blocks, Q4_K), decoded)
    assert_product(cuda.multiply_packed(ACTIVATIONS, expected.blocks, Q4_K), ACTIVATIONS, decoded.T)
    assert_product(cuda.multiply(ACTIVATIONS, WEIGHTS.T), ACTIVATIONS, WEIGHTS.T)


@pytest.mark.parametrize("name", ["INT4:64", "INT4:channel"])
def test_cuda_strips_hold_whole_groups(cuda, monkeypatch, name):
    monkeypatch.setattr(device, "WINDOW", 512)
    format, hessian = group_format(name, 192, "BF16"), (ACTIVATIONS.T @ ACTIVATIONS)[:192, :192]
    assert_as_plain(cuda, WEIGHTS[:5, :192], format, factorize(hessian, 0.1, group=format.ordered_in))


def test_cuda_memory_does_not_grow_with_the_tensor(cuda, counters, monkeypatch):
    monkeypatch.setattr(device, "WINDOW", 4096)
    values = np.tile(WEIGHTS[:, :512], (8, 1))
    blocks = cuda.encode(values, Q4_K).blocks
    cuda.decode(blocks, Q4_K), cuda.multiply_packed(values[:20], blocks, Q4_K), cuda.encode(values, INT4)
    assert counters("peak bytes") < values.nbytes


def test_cuda_small_tensors_share_a_launch(cuda, counters):
    parts = [WEIGHTS[row : 2 * row + 1, : 256 * (1 + row % 2)] for row in range(6)]
    with ThreadPoolExecutor(len(parts)) as pool:
        with ExitStack() as busy:
            for _ in range(device.LANES):
                busy.enter_context(cuda.gpu.lane())
            futures = [pool.submit(cuda.encode, part, Q4_K) for part in parts]
            while len(cuda._encoder._waiting[Q4_K,]) < len(parts):
                os.sched_yield()
        for part, future in zip(parts, futures, strict=True):
            assert_array_equal(future.result().blocks, PLAIN.encode(part, Q4_K).blocks)
    assert (counters("launches"), counters("tallest grid")) == (2, len(parts))


@pytest.mark.parametrize("team", [4, 32])
@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL", "INT4:32", "INT3:channel", "AFFINE4:32", "FP8"])
def test_cuda_teams_find_what_one_thread_would(cuda, name, team):
    """In the row of tiny values, trials with different scales tie."""
    format = FORMATS.get(name) or group_format(name, 256, "BF16")
    values = WEIGHTS[[3, 5, 6], :256]
    factor = factorize((ACTIVATIONS.T @ ACTIVATIONS)[:256, :256], 0.1, group=format.ordered_in)
    for importance in (factor, None):
        cuda.gpu.threads = team * (len(values) if importance else values.size // format.block_size)
        found, expected = cuda.encode(values, format, importance), PLAIN.encode(values, format, importance)
        assert_array_equal(found.blocks, expected.blocks)
        assert_array_equal(found.losses, expected.losses)


def test_cuda_carries_over_ragged_tiles(cuda):
    values, format = np.resize(WEIGHTS, (67, 224)), FORMATS["Q8_0"]
    assert_as_plain(cuda, values, format, factorize((ACTIVATIONS.T @ ACTIVATIONS)[:224, :224], 0.1))


@pytest.mark.parametrize("importance", [None, FACTOR], ids=["plain", "fed"])
def test_several_formats_are_measured_together(backend, importance):
    formats, values = [Q4_K, FORMATS["F16"], FORMATS["Q8_0"], group_format("INT4:32", 512, "BF16")], WEIGHTS[:2, :512]
    expected = [PLAIN.encode(values, format, importance).losses for format in formats]
    assert_array_equal(backend.losses(values, formats, importance), expected)


def blank_factor(columns, rank):
    panels = np.zeros((columns // 8, 256 if rank else columns, 8), np.float32)
    between = np.zeros((rank // 8, columns, 8), np.float32), np.zeros((columns // 8, rank, 8), np.float32)
    ones, between = np.ones(columns, np.float32), between if rank else ()
    factor = Factor(np.arange(columns, dtype=np.int32), panels, ones[:, None], 1, ones, 1, *between)
    return factor, sum(one.nbytes for one in (panels, *between))


@pytest.mark.parametrize(("rows", "columns", "rank"), [(4096, 14336, 512), (14336, 4096, 0), (1024, 4096, 0)])
def test_cuda_feedback_fills_the_card_on_an_8b_layer(h100, counters, rows, columns, rank):
    values, (factor, factor_bytes) = np.zeros((rows, columns), np.uint16), blank_factor(columns, rank)
    h100.losses(sample := values[: rows // 64], [Q4_K, FORMATS["Q8_0"], FORMATS["IQ4_NL"]], factor)
    assert 1 <= counters("bytes sent") / (sample.nbytes + factor_bytes) < 1.03 and counters("busy streams") == 3
    assert counters("round_run blocks") / counters("round_run launches") == 16 * len(sample) // 128
    before = {name: counters(name) for name in ("bytes sent", "bytes fetched", *KERNEL_COUNTS)}
    blocks = h100.encode(values, Q4_K, factor).blocks
    sent, fetched, rounds, rounding, products, tiles = (counters(name) - count for name, count in before.items())
    assert 1 <= sent / values.nbytes < 1.1 and 1 <= fetched / blocks.nbytes < 1.01
    assert rounds == columns // 128 and rounding / rounds >= 128 and tiles / products >= 132


def test_cuda_rounding_fills_the_card_on_an_8b_layer(h100, counters):
    values = np.zeros((4096, 14336), np.uint16)
    h100.encode(values, Q4_K), h100.encode(values, group_format("INT4:128", 14336, "BF16"))
    assert (counters("encode launches"), 128 * counters("encode blocks")) == (1, values.size // 256)
    assert (counters("round_groups launches"), 128 * counters("round_groups blocks")) == (1, values.size // 128)
    assert 2 <= counters("bytes sent") / values.nbytes < 2.01


def test_cuda_is_given_whole_matrices_and_the_record_is_of_pieces(counters, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_WEIGHTS", 2048)
    save_file({"w": WEIGHTS[:, :512].copy()}, source := tmp_path / "m.safetensors")
    ops = [{"op": "LOAD", "outputs": ["w"], "params": {"tensor": "w"}}]
    ops += [{"op": "QUANTIZE", "inputs": ["w"], "outputs": ["q"], "params": {"format": "Q8_0"}}]
    (ir := tmp_path / "ir.json").write_text(
        json.dumps({"ops": [*ops, {"op": "EMIT", "inputs": ["q"], "outputs": ["o"]}]})
    )

    def run(backend):
        record = tensorroll.run(ir, tmp_path / f"{backend}.safetensors", source, tensorroll.RunOptions(backend=backend))
        return record.artifacts[0].sha256, [{**op.detail, "device": None} for op in record.ops]

    run("cuda")  # The first also checks the device.
    before = counters("encode launches")
    assert run("cuda") == (expected := run("cpu")) and expected[1][1]["pieces"] == 5
    assert counters("encode launches") == before + 1


@pytest.mark.parametrize("name", ["INT2", "INT5:3x50", "INT8", "FP8", "CB3", "TCQ2", "TCQ4.375", "TCQ6.5", "TCQ8"])
def test_codes_are_the_scalar_kernels(backend, name):
    leaf, values = Leaf(format=name), np.ascontiguousarray(WEIGHTS[:, :301])
    assert_array_equal(data := FormEncoder(backend).encode(leaf, values), FormEncoder(PLAIN).encode(leaf, values))
    assert_array_equal(*(FormEncoder(one).decode(leaf, values.shape, data) for one in (backend, PLAIN)))


@pytest.mark.parametrize("name", ["TCQ4.5", "INT3", "FP8"])
def test_codes_with_feedback_are_the_scalar_kernels(backend, name):
    leaf, values = Leaf(format=name, by_columns=True), np.resize(WEIGHTS, (40, 152))
    metric = ErrorMetric(1.0, Hessian((ACTIVATIONS.T @ ACTIVATIONS)[:152, :152] + np.eye(152, dtype=np.float32)))
    assert_array_equal(*(FormEncoder(one).encode(leaf, values, metric) for one in (backend, PLAIN)))


@pytest.fixture(params=[*_native.instruction_sets(), "cuda", *SIMULATORS])
def name(request):
    return request.param


@pytest.fixture
def gated(name, request):
    """Every back end. In all but their gates, the simulators are cpu."""
    if name in SIMULATORS:
        return request.getfixturevalue("simulators")(name)
    return request.getfixturevalue("cuda") if name == "cuda" else CpuBackend(name)


@pytest.mark.parametrize("qubits", range(1, 9))
def test_the_gates_are_the_circuit(gated, qubits):
    size, angles = 2**qubits, tuple(0.3 + 0.7 * q for q in range(qubits))
    blocks = np.concatenate([WEIGHTS[2:7, :size], -np.eye(size, dtype=np.float32)[[0, -1]], -WEIGHTS[5:6, :size]])
    norms = np.linalg.norm(blocks.astype(np.float64), axis=1, keepdims=True)
    for turns, entangled in ((angles, True), (angles, False), ((), True)):
        found = gated.apply_gates(blocks, gates := Gates(qubits, turns, entangled))
        assert np.all(np.abs(found - PLAIN.apply_gates(blocks, gates)) <= 1e-6 * norms * (gated.name in SIMULATORS))
        assert np.all(np.abs(found - blocks @ unitary(qubits, turns or 0, entangled).T) <= 1e-6 * norms)
        back = gated.apply_gates(found, Gates(qubits, turns, entangled, inverse=True))
        assert np.all(np.abs(back - blocks) <= 1e-6 * norms)


@pytest.mark.parametrize("qubits", [1, 3, 8])
def test_gates_on_a_ragged_last_block(gated, qubits):
    form = Circuit(n_qubits=qubits, angles=tuple(-0.4 * q - 1 for q in range(qubits)), entangled=True, parts=(OPEN,))
    values = np.ascontiguousarray(WEIGHTS[:3, :91])
    data = FormEncoder(gated).encode(form, values)
    assert_allclose(data.view(np.float32), FormEncoder(PLAIN).encode(form, values).view(np.float32), atol=1e-6)
    assert_allclose(FormEncoder(gated).decode(form, values.shape, data), values, atol=1e-6)


def test_shot_error_falls_with_the_root_of_the_shots(gated):
    """An amplitude's variance is (1 - p) / (4 shots), so a state of 8 errs by the root of 7 / (4 shots)."""
    gates = Gates(3, (0.3, 1.0, 1.7), entangled=True)
    exact = np.resize(np.float32([3, -4, 5, 4, -2, 3, -6, 3]) / 12, (24, 8))
    exact /= np.linalg.norm(exact[0])
    blocks = PLAIN.apply_gates(exact, replace(gates, inverse=True))
    for shots in (90, 810):
        found = gated.sample_gates(blocks, gates, shots, seed=0)
        assert 0.8 < np.sqrt(np.square(found - exact).sum(1).mean() * 4 * shots / 7) < 1.25


def test_blocks_get_their_own_shots_and_a_seed_repeats_them(gated):
    blocks, gates = np.tile(WEIGHTS[:1, :16], (7, 1)), Gates(4, (0.3, 1.0, 1.7, 2.4), entangled=True)
    blocks[0] = 0
    found = gated.sample_gates(blocks, gates, 100, seed=7)
    assert_array_equal(found, gated.sample_gates(blocks, gates, 100, seed=7))
    assert not found[0].any()
    # Seeds that are merely shifted by a shot would give counts that differ by 2 at most.
    both = np.concatenate([found[1:], gated.sample_gates(blocks, gates, 100, seed=8)[1:]])
    counts = 100 * np.square(both) / np.square(blocks[1]).sum()
    assert min(np.abs(one - other).sum() for one, other in combinations(counts, 2)) > 6
