"""The encoders of the group formats. compressed-tensors unpacks what they write."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from numpy.testing import assert_allclose, assert_array_equal
from test_feedback import HESSIAN, WEIGHTS

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format
from tensorroll_cli.formats.hessian import factorize

FORMATS = [
    *(group_format(name, 512, "BF16") for name in (*NAMES, *AFFINE_NAMES)),
    group_format("AFFINE3", 512, "F16"),
    group_format("INT4", 512, "F16"),
    group_format("FP8", 512, "none"),
]
every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: f"{format.name}-{format.scale_dtype}")


def judged(blocks, format):
    codes, *scales = map(torch.from_numpy, format.planes(blocks))
    if format.floating:
        levels = codes.view(torch.float8_e4m3fn).float()
    else:
        levels = unpack_from_int32(codes.view(torch.int32), format.code_bits, (len(codes), 512)).float()
        levels += (1 << format.code_bits - 1) * (format.family == "AFFINE")
    for plane, operation in zip(scales, (torch.mul, torch.add), strict=False):
        dtype = torch.float16 if format.scale_dtype == "F16" else torch.bfloat16
        levels = operation(levels, plane.view(dtype).float().repeat_interleave(format.block_size, 1))
    return levels.numpy()


def test_bytes_by_hand():
    values = np.tile(np.arange(-8, 8, dtype=np.float32) / 2, (1, 2))
    block = CpuBackend().encode(values, group_format("INT4", 32, "BF16")).blocks.tobytes()
    assert block.hex() == "1032547698badcfe" * 2 + "003f"
    values = np.tile(np.arange(8, dtype=np.float32) / 2 - 1, (1, 4))
    block = CpuBackend().encode(values, group_format("AFFINE3:32", 32, "BF16")).blocks.tobytes()
    assert block.hex() == "88c6fa" * 4 + "003f" + "80bf"


def test_bare_fp8_rounds_as_torch_does():
    values = (np.geomspace(1e-4, 448, 2048) * np.resize([1, -1], 2048)).astype(np.float32).reshape(4, 512)
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert_array_equal(CpuBackend().encode(values, FORMATS[-1]).blocks, expected)


@every_format
def test_it_decodes_as_the_library_does_and_beats_scaling_by_the_largest_value(format):
    encoded = CpuBackend().encode(WEIGHTS, format)
    decoded = judged(encoded.blocks, format)
    assert_array_equal(decoded, format.decode(CpuBackend(), encoded.blocks))
    assert_allclose(encoded.losses, ((decoded - WEIGHTS) ** 2).sum(1), rtol=1e-4)
    if not format.floating:
        groups, top = WEIGHTS.reshape(-1, format.block_size), 1 << format.code_bits - 1
        scales = np.abs(groups).max(1, keepdims=True) / (top - 0.5)
        assert (
            encoded.losses.sum()
            < (1 if format.code_bits > 4 else 0.9)
            * ((np.round(groups / scales).clip(-top, top - 1) * scales - groups) ** 2).sum()
        )


@every_format
def test_feedback_beats_importance_and_reports_its_real_loss(format):
    factor = factorize(HESSIAN, 0.01, group=format.ordered_in)

    def losses(encoded):
        errors = judged(encoded.blocks, format).astype(np.float64) - WEIGHTS
        return ((errors @ (HESSIAN + np.diag(factor.diagonal - HESSIAN.diagonal()))) * errors).sum(1)

    encoded = CpuBackend().encode(WEIGHTS, format, factor)
    assert_allclose(encoded.losses, losses(encoded), rtol=2e-3)
    assert encoded.losses.sum() < 0.3 * losses(CpuBackend().encode(WEIGHTS, format, factor.diagonal)).sum()


@every_format
@pytest.mark.parametrize("fed", [False, True])
def test_degenerate_rows_stay_finite(format, fed):
    rows = np.array([np.zeros(512), np.full(512, 0.37), np.full(512, -1e-30), np.eye(512)[300]], np.float32)
    factor = factorize(HESSIAN, 0.01, group=format.ordered_in) if fed else None
    decoded = judged(CpuBackend().encode(rows, format, factor).blocks, format)
    assert_allclose(decoded, rows, atol=0.07)
    assert not decoded[0].any()
