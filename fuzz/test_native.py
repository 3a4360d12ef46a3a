"""The kernels on any bit patterns, strides and sizes. Buffers are exact, so a sanitizer sees a byte too many."""

import numpy as np
import pytest

from tensorroll_cli import _native
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.codebook import CodebookFormat, trellis_formats
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format
from tensorroll_cli.formats.hessian import factorize
from tensorroll_cli.formats.kernels import RUN, Gates
from tensorroll_cli.sources.tensor import ARRAY_TYPES, widened

ROUNDS = 20


@pytest.fixture(params=_native.instruction_sets())
def cpu(request):
    return CpuBackend(request.param)


def noise(chance, shape, dtype=np.float32):
    """Any bits, NaN and infinity among them; or ordinary values on any scale."""
    if dtype != np.float32 or chance.integers(2):
        return chance.integers(256, size=(*shape, np.dtype(dtype).itemsize), dtype=np.uint8).view(dtype)[..., 0]
    return (chance.normal(size=shape) * 2.0 ** chance.integers(-150, 124)).astype(np.float32)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_formats(cpu, format):
    chance = np.random.default_rng(format.ggml_type)
    for dtype in list(ARRAY_TYPES) * ROUNDS:
        rows, columns = chance.integers(20), format.block_size * chance.integers(1, 3)
        values = noise(chance, (rows, columns), ARRAY_TYPES[dtype])
        assert _native.scan(values, dtype)[1] == np.count_nonzero(~np.isfinite(widened(values)))
        values = [values, np.asfortranarray(values), values[::-1, ::-1]][chance.integers(3)]
        importances = [None, chance.random(columns, np.float32)]
        if format.block_size > 1:
            importances.append(factorize(np.cov(chance.normal(size=(columns, 8))).astype(np.float32), 0.01))
        encoded = cpu.encode(values, format, importances[chance.integers(len(importances))]).blocks
        for blocks in (encoded, noise(chance, encoded.shape, np.uint8)):
            assert cpu.decode(blocks, format).shape == values.shape
        if "gemm" in format.native:
            activations = noise(chance, (chance.integers(40), columns))
            assert cpu.multiply_packed(activations, blocks, format).shape == (len(activations), rows)


@pytest.mark.parametrize(
    "code", [*trellis_formats(), *(CodebookFormat("CB", bits, "32") for bits in range(2, 9))], ids=str
)
def test_codes(cpu, code):
    chance = np.random.default_rng(code.run_bytes)
    for _ in range(ROUNDS):
        levels, runs = noise(chance, (code.level_count,)), noise(chance, (chance.integers(20), RUN))
        encoded = cpu.encode_runs(runs, levels, code)
        for stored in (encoded, noise(chance, encoded.shape, np.uint8)):
            assert np.isin(cpu.decode_runs(stored, levels, code).view(np.uint32), levels.view(np.uint32)).all()
        assert cpu.piece_errors(runs.reshape(-1, 32), noise(chance, (8 * len(runs),)), levels).size == 8 * len(runs)
        shape = count, _ = 8 * chance.integers(20), 32 * chance.integers(3)
        columns, scales, panels = noise(chance, shape), noise(chance, shape), noise(chance, (count // 8, count, 8))
        assert len(cpu.feed_back_runs(columns, scales, panels, levels, code)) == columns.size // RUN


@pytest.mark.parametrize("qubits", range(1, 9))
def test_gates(cpu, qubits):
    chance = np.random.default_rng(qubits)
    for _ in range(ROUNDS):
        turned, entangled, inverse = map(bool, chance.integers(2, size=3))
        gates = Gates(qubits, tuple(chance.normal(size=qubits * turned)), entangled, inverse)
        blocks = noise(chance, (chance.integers(5), 1 << qubits))
        assert cpu.apply_gates(blocks, gates).shape == blocks.shape


@pytest.mark.parametrize(
    ("name", "scales"), [*((name, "F16") for name in (*NAMES, *AFFINE_NAMES)), ("FP8", "BF16"), ("FP8", "none")]
)
def test_group_formats(cpu, name, scales):
    chance = np.random.default_rng(len(name))
    for dtype in list(ARRAY_TYPES) * 4:
        columns = (32 if "channel" in name or name == "FP8" else 128) * chance.integers(1, 4)
        values, format = (
            noise(chance, (chance.integers(1, 20), columns), ARRAY_TYPES[dtype]),
            group_format(name, columns, scales),
        )
        hessian = np.cov(chance.normal(size=(columns, 8))).astype(np.float32)
        factor = [None, factorize(hessian, 0.01, group=format.ordered_in)][chance.integers(2)]
        with np.errstate(all="ignore"):
            assert format.decode(cpu, cpu.encode(values, format, factor).blocks).shape == values.shape
