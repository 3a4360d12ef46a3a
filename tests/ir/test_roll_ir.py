"""Short plans, and IR written by hand, for the roll container."""

import json
import math

import numpy as np
import pytest
import roll_reader
from numpy.testing import assert_allclose, assert_array_equal
from programs import op, write_ir
from rolls import normal, relative_error, restored, save

W = normal(45, 70)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source.safetensors", {"w": W, "copy": W.copy(), "other": normal(5), "ids": np.arange(3)})


@pytest.fixture
def chain(cli, source, out, tmp_path):
    """Runs ops in a row on `w`, and gives what is restored."""

    def run(*steps, status=0):
        ops = [op(name, [f"v{i}"], f"v{i + 1}", **params) for i, (name, params) in enumerate(steps)]
        ir = write_ir(tmp_path / "ir.json", op("LOAD", [], "v0", tensor="w"), *ops, op("EMIT", [f"v{len(ops)}"], "y"))
        said = cli("run", ir, "--model", source, "-o", out, status=status).stderr
        if status:
            return said
        found = restored(cli, out)["y"].numpy()
        assert_allclose(roll_reader.read(out).get("y", found), found, atol=2e-5)
        return found

    return run


def record(out):
    return json.loads(out.with_name(f"{out.name}.run.json").read_text())["ops"]


def best_of_rank(matrix, rank):
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank] * s[:rank] @ vt[:rank]


@pytest.mark.parametrize(
    ("decision", "params", "least", "most"),
    [
        ("QUANTIZE", {}, 1e-5, 5e-5),
        ("QUANTIZE", {"bits": 3, "depth": 2}, 0.02, 0.04),
        ("FACTORIZE", {}, relative_error(best_of_rank(W, 4), W), 1.02 * relative_error(best_of_rank(W, 4), W)),
        ("PRUNED", {}, 0.06, 0.08),
        ("ROUTED", {"bits": 4}, 0.008, 0.02),
        ("RECONSTRUCTED", {"bits": 4, "rank": 20}, 0.0005, 0.003),
        ("QUANTUM-ENCODED", {"bits": 4, "n_qubits": 3, "angles": [0.3, 1, 2]}, 0.003, 0.01),
        ("quantum-encoded", {"shots": 4096, "seed": 1}, 0.012, 0.025),
    ],
)
def test_a_short_plan(cli, source, out, tmp_path, decision, params, least, most):
    plan = {"w": {"decision": decision, "cost_params": params}, "copy": {"decision": "MERGED"}}
    (tmp_path / "short.json").write_text(json.dumps(plan))
    assert cli.json("build-ir", "short.json", "--model", source, "-o", "ir.json")["target"] == "roll"
    assert decision.upper() in cli("inspect", "short.json").stdout
    cli("run", "short.json", "--model", source, "-o", out)
    back = restored(cli, out)
    assert least < relative_error(back["w"], W) < most and out.stat().st_size < 0.5 * W.nbytes
    assert_array_equal(back["copy"], back["w"])
    assert_array_equal(back["other"], normal(5))
    assert_allclose(roll_reader.read(out)["w"], back["w"], atol=1e-5)
    assert cli.json("inspect", out)["decisions"].keys() == {decision.upper(), "MERGED", "PRESERVE"}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"other": {"decision": "MERGED"}}, "other: it is MERGED, but no other tensor is identical"),
        ({"ids": {"decision": "QUANTIZE"}}, "ids: it is I64"),
        ({"w": {"decision": "QUANTIZE", "cost_params": {"bits": 9}}}, "w: no format has 9 bits"),
        ({"w": {"decision": "QUANTUM-ENCODED", "cost_params": {"n_qubits": 9}}}, "n_qubits"),
        ({"w": {"decision": "SPLIT", "halves": [{"decision": "PRUNED"}, {"decision": "MERGED"}]}}, "not identical"),
    ],
)
def test_a_wrong_short_plan(cli, source, out, tmp_path, entries, message):
    (tmp_path / "short.json").write_text(json.dumps(entries))
    assert message in cli("run", "short.json", "--model", source, "-o", out, status=2).stderr


def test_an_edited_tree_is_obeyed(cli, source, out, tmp_path):
    cli("plan", source, "--bits", 9, "-o", path := tmp_path / "plan.json")
    assert not cli.json("inspect", path)["edited"]
    plan = json.loads(path.read_text())
    plan["tensors"]["copy"] |= {
        "decision": "SPLIT",
        "axis": 1,
        "halves": [{"decision": "PRESERVE"}, {"decision": "PRUNED", "cost_params": {"keep": 0}}],
    }
    path.write_text(json.dumps(plan))
    assert "edited since" in cli("inspect", path).stdout
    cli("run", path, "-o", out)
    assert_array_equal(restored(cli, out)["w"], W * (np.arange(70) < 35))


@pytest.mark.parametrize("lowered", [False, True])
def test_the_designs_example_takes_its_target_from_the_output(cli, out, tmp_path, lowered):
    ops = op("LOAD", [], "a", data=[[1, 2], [3, 4]]), op("GEMM", ["a", "a"], "b"), op("QUANTIZE", ["b"], "q", bits=4)
    ir = write_ir(tmp_path / "ir.json", *ops, op("EMIT", ["b"], "out"), op("EMIT", ["q"], "rough"))
    cli("lower", ir, "-o", "program")
    assert cli.json("run", "program" if lowered else ir, "-o", out)["artifacts"][0]["formats"].keys() == {"F32", "INT4"}
    back = restored(cli, out)
    assert back["out"].tolist() == [[7, 10], [15, 22]]
    assert_allclose(back["rough"], back["out"], atol=1.6)


def test_slices_rolls_and_factors(chain):
    assert_array_equal(chain(("SLICE", {"slices": [None, [3, 9]]})), W[:, 3:9])
    assert_array_equal(chain(("ROLL", {"depth": 8}), ("RECONSTRUCT", {})), W)
    halves = np.hstack([best_of_rank(W[:, :35], 10), best_of_rank(W[:, 35:], 10)])
    assert_allclose(chain(("ROLL", {"axis": 1}), ("FACTOR", {"rank": 10})), halves, atol=1e-4)
    assert_allclose(chain(("FACTOR", {"rank": 99}), ("TRANSPOSE", {})), W.T, atol=1e-4)
    assert_allclose(
        chain(
            ("BALANCE", {"transposed": True}), ("ROTATE", {"haar": 15, "seed": 3}), ("ROUTE", {"counts": [1, 60, 9]})
        ),
        W,
        atol=1e-5,
    )


def test_gates_fuse_and_still_have_their_records(chain, out):
    found = chain(("ROLL", {"depth": 2}), ("ROTATE", {"angles": [0.4, 1.1, 2.0]}), ("ENTANGLE", {}), ("MEASURE", {}))
    assert_allclose(found, W, atol=1e-5)
    assert [(one["op"], one["state"], one["detail"].get("fused_into")) for one in record(out)[2:5]] == [
        ("ROTATE", "EXECUTED", 4),
        ("ENTANGLE", "EXECUTED", 4),
        ("MEASURE", "EXECUTED", None),
    ]


def test_gates_that_cannot_fuse_give_the_same(cli, source, out, tmp_path):
    ops = op("LOAD", [], "w", tensor="w"), op("ROTATE", ["w"], "r", n_qubits=4), op("ENTANGLE", ["r"], "e")
    found = []
    for extra in ([], [op("EMIT", ["r"], "too")]):
        ir = write_ir(tmp_path / "ir.json", *ops, op("QUANTIZE", ["e"], "q", bits=3), op("EMIT", ["q"], "y"), *extra)
        cli("run", ir, "--model", source, "-o", out)
        assert ("fused_into" in record(out)[1]["detail"]) == (not extra)
        found.append(restored(cli, out)["y"])
    assert_array_equal(*found)


def test_shot_error_falls_with_the_root_of_the_shots(chain):
    def measured(**params):
        return chain(("ROLL", {"depth": 0, **params}), ("ROTATE", {}), ("ENTANGLE", {}), ("MEASURE", {}))

    few, many = (math.sqrt(relative_error(measured(shots=shots), W)) for shots in (4096, 409600))
    assert few == pytest.approx(0.135, rel=0.1) and few / many == pytest.approx(10, rel=0.15)
    assert_array_equal(measured(shots=50, seed=1), measured(shots=50, seed=1))
    assert not np.array_equal(measured(shots=50, seed=1), measured(shots=50, seed=2))


@pytest.mark.parametrize(
    ("name", "params", "rule"),
    [
        ("SLICE", {"slices": [[3, 46]]}, "hi <= 45"),
        ("SLICE", {"slices": [None] * 3}, "names 3 axes"),
        ("ROLL", {"axis": 2}, "no axis 2"),
        ("ROLL", {"depth": -1}, "depth"),
        ("FACTOR", {"rank": 0}, "rank"),
        ("ROTATE", {"angles": [1, 2], "n_qubits": 3}, "2 angles do not suit 3 qubits"),
        ("ROTATE", {"fused": True}, "cannot run them"),
        ("MEASURE", {"shots": 0}, "shots"),
        ("PRUNE", {"keep": 9999}, "cannot keep"),
        ("ROUTE", {"counts": [1, 2]}, "do not add up"),
        ("QUANTIZE", {"bits": 1}, "no format has 1 bits"),
        ("RECONSTRUCT", {"shape": [2, 2]}, "place of its own shape"),
    ],
)
def test_the_verifier_names_the_op_and_the_rule(chain, name, params, rule):
    said = chain((name, params), status=2)
    assert rule in said and ("EMIT" if "fused" in params else name) in said


def test_what_depends_on_a_failed_op_is_not_executed(cli, out, tmp_path):
    ops = op("LOAD", [], "a", data=[[1e30, 1], [2, 3]]), op("ROTATE", ["a"], "r"), op("ENTANGLE", ["r"], "e")
    cli("run", write_ir(tmp_path / "ir.json", *ops, op("EMIT", ["e"], "y")), "-o", out, status=2)
    states = [one["state"] for one in json.loads(out.with_name(f"{out.name}.failed.json").read_text())["ops"]]
    assert states == ["EXECUTED", "NOT EXECUTED", "FAILED", "NOT EXECUTED"] and not out.exists()
