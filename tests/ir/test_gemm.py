"""GEMM in hand-written IR, the layout ops before it, and the padding pass."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from outside import formats, weights
from programs import op, write_ir
from safetensors.numpy import save_file

import tensorroll_cli as tensorroll
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.ir.ops import Ir
from tensorroll_cli.sources import scan

RANDOM = np.random.default_rng(2)
HEADS = RANDOM.normal(size=(5, 3, 64)).astype(np.float32)
X = RANDOM.normal(size=(2, 3, 64)).astype(np.float32)


def rounded(values, name="Q4_0"):
    blocks = CpuBackend().encode(values.reshape(-1, values.shape[-1]), FORMATS[name]).blocks
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(values.shape)


def attention_output(*more):
    """[n, heads, head_dim] weights and [m, heads, head_dim] activations, both collapsed before the GEMM."""
    return [
        op("LOAD", [], "w", data=HEADS.tolist()),
        op("QUANTIZE", ["w"], "packed", format="Q4_0"),
        op("TRANSPOSE", ["packed"], "turned", axes=[1, 2, 0]),
        op("RESHAPE", ["turned"], "matrix", shape=[-1, 5]),
        op("LOAD", [], "x", data=X.tolist()),
        op("RESHAPE", ["x"], "rows", shape=[2, -1]),
        op("GEMM", ["rows", "matrix"], "y"),
        op("EMIT", ["y"], "result"),
        *more,
    ]


EXPECTED = X.reshape(2, -1) @ rounded(HEADS).reshape(5, -1).T


def lowered(ops, backend="cuda"):
    return tensorroll.lower(Ir.model_validate({"ops": ops}), backend).manifest.ir


def test_the_designs_example_needs_no_checkpoint(cli, tmp_path, out):
    ops = op("LOAD", [], "a", data=[[1, 2], [3, 4]]), op("GEMM", ["a", "a"], "b"), op("EMIT", ["b"], "out")
    cli("run", write_ir(tmp_path / "ir.json", *ops), "-o", out)
    assert weights(out)["out"].tolist() == [[7, 10], [15, 22]]
    cli("verify", out)


def test_packed_weights_stay_packed_through_layout_ops(cli, tmp_path, out):
    cli("run", write_ir(tmp_path / "ir.json", *attention_output()), "-o", out)
    assert_allclose(weights(out)["result"], EXPECTED, atol=1e-4)
    assert cli.json("inspect", f"{out}.run.json")["ops"][6]["detail"]["kernel"] == "packed Q4_0"


def test_padding_bakes_in_the_layout_and_changes_no_result(out):
    ir = lowered(attention_output())
    assert [one.op for one in ir.ops] == ["LOAD", "QUANTIZE", "LOAD", "RESHAPE", "PAD", "PAD", "GEMM", "EMIT"]
    assert ir.ops[5].inputs == ("packed",) and ir.ops[4].params.length == ir.ops[5].params.length == 512
    tensorroll.run(Ir.model_validate(ir.as_json()), out, running=tensorroll.RunOptions(backend="cpu"))
    assert_allclose(weights(out)["result"], EXPECTED, atol=1e-4)
    assert lowered(ir.as_json()["ops"]) == ir


def test_weights_are_padded_once_and_other_consumers_get_them_unpadded(out, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_WEIGHTS", 4)
    more = (
        op("GEMM", ["rows", "matrix"], "z"),
        op("EMIT", ["z"], "again"),
        op("EMIT", ["packed"], "packed:padded"),
        op("EMIT", ["turned"], "decoded"),
    )
    ir = lowered(attention_output(*more))
    assert [one.outputs[0] for one in ir.ops if one.op in ("PAD", "TRANSPOSE")] == [
        "turned",
        "rows:padded",
        "packed:padded'",
    ]
    record = tensorroll.run(ir, out, running=tensorroll.RunOptions(backend="cpu", threads=4))
    assert [one.detail["pieces"] for one in record.ops if one.op in ("PAD", "GEMM")] == [1, 1, 2, 2]
    assert formats(out)["packed:padded"] == "Q4_0"
    assert_array_equal(weights(out)["packed:padded"], rounded(HEADS))
    assert_array_equal(weights(out)["decoded"], rounded(HEADS).transpose(1, 2, 0))
    assert_allclose(weights(out)["again"], EXPECTED, atol=1e-4)


def test_an_aligned_k_dense_weights_and_the_cpu_are_untouched():
    aligned = attention_output()
    aligned[0]["params"]["data"], aligned[4]["params"]["data"] = (
        np.ones((5, 8, 64)).tolist(),
        np.ones((2, 8, 64)).tolist(),
    )
    dense = attention_output()
    dense[1]["params"]["format"] = "F16"
    for ops, backend in ((aligned, "cuda"), (dense, "cuda"), (attention_output(), "cpu")):
        assert [one.op for one in lowered(ops, backend).ops] == [one["op"] for one in ops]


@given(st.lists(st.integers(0, 999), max_size=4), st.sampled_from([2, 32, 64, 96]), st.booleans(), st.booleans())
def test_any_layout_gives_numpys_product(tmp_path_factory, seeds, rows, on_the_left, padded):
    values, ops = (
        rounded(HEADS[:4]),
        [op("LOAD", [], "w", data=HEADS[:4].tolist()), op("QUANTIZE", ["w"], "0", format="Q4_0")],
    )
    for number, seed in enumerate(seeds):
        if seed % 2:
            axes = np.random.default_rng(seed).permutation(values.ndim).tolist()
            values, step = values.transpose(axes), op("TRANSPOSE", [str(number)], str(number + 1), axes=axes)
        else:
            shape = [[-1], [2, -1, 32], [-1, 64], [32, 3, -1], [6, 32, 4]][seed % 5]
            values, step = values.reshape(shape), op("RESHAPE", [str(number)], str(number + 1), shape=shape)
        ops.append(step)
    values = values.reshape(rows, -1)
    x = np.random.default_rng(0).normal(size=(values.shape[1], 3) if on_the_left else (3, rows))
    ops += [op("RESHAPE", [str(len(seeds))], "matrix", shape=[rows, -1]), op("LOAD", [], "x", data=x.tolist())]
    ops += [op("GEMM", ["matrix", "x"] if on_the_left else ["x", "matrix"], "y"), op("EMIT", ["y"], "result")]
    out = tmp_path_factory.mktemp("gemm") / "out.gguf"
    tensorroll.run(lowered(ops, "cuda" if padded else "cpu"), out, running=tensorroll.RunOptions(backend="cpu"))
    assert_allclose(weights(out)["result"], values @ x if on_the_left else x @ values, atol=1e-4)


def test_tensors_from_a_bare_safetensors_file(cli, tmp_path, out):
    matrix = RANDOM.normal(size=(9, 256)).astype(np.float16)
    save_file({"w": matrix, "x": matrix[:6].reshape(2, 3, 256)}, tmp_path / "m.safetensors")
    ops = [op("LOAD", [], name, tensor=name) for name in "wx"]
    ops += [op("QUANTIZE", ["w"], "q", bits=6), op("TRANSPOSE", ["q"], "t"), op("GEMM", ["x", "t"], "y")]
    path = write_ir(tmp_path / "ir.json", *ops, op("EMIT", ["y"], "result"))
    assert "--model" in cli("run", path, "-o", out, status=2).stderr
    cli("run", path, "--model", "m.safetensors", "-o", out)
    assert_allclose(weights(out)["result"], matrix[:6].reshape(2, 3, 256) @ rounded(matrix, "Q6_K").T, atol=1e-3)


def test_a_long_chain_of_shared_values(cli, tmp_path, out):
    squares = [op("GEMM", [str(i), str(i)], str(i + 1)) for i in range(1500)]
    ops = op("LOAD", [], "0", data=[[1, 1], [0, 0]]), *squares, op("EMIT", ["1500"], "result")
    cli("run", write_ir(tmp_path / "ir.json", *ops), "-o", out)
    assert weights(out)["result"].tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            op("GEMM", ["a", "a"], "b"),
            "op 1 (GEMM b): it multiplies [..., k] by [k, n], not [2, 3] by [2, 3]; TRANSPOSE",
        ),
        (op("GEMM", ["a"], "b"), "it takes 2 inputs"),
        (op("RESHAPE", ["a"], "b", shape=[4, -1]), "does not hold the 6 values"),
        (op("TRANSPOSE", ["a"], "b", axes=[0, 0]), "each of its input's 2 axes once"),
        (op("PAD", ["a"], "b", length=2), "no longer than `length` 2"),
    ],
)
def test_wrong_shapes_are_refused_by_name(cli, tmp_path, out, wrong, message):
    path = write_ir(
        tmp_path / "ir.json", op("LOAD", [], "a", data=[[1, 2, 3], [4, 5, 6]]), wrong, op("EMIT", ["b"], "c")
    )
    assert message in cli("run", path, "-o", out, status=2).stderr
