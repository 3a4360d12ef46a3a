"""Statistics find their tensors in a GGUF file by content, whatever a converter did to them."""

import converted
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate
from tensorroll_cli.statistics.file import StatisticsFile
from tensorroll_cli.statistics.matching import matched

GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
ROWS, COLUMNS = np.random.default_rng(0).permutation(64), np.random.default_rng(1).permutation(256)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("matching") / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "LENGTH", 16)
        tensorroll.calibrate(folder, folder / "m.stats")
    return folder


@pytest.fixture
def traced(made, tmp_path):
    """The statistics that a plan finds for these values, and the measured ones by name."""
    statistics = StatisticsFile(made / "m.stats")

    def run(change, kind="BF16", name="blk.0.x.weight"):
        path = converted.write(
            tmp_path / "in.gguf", {"blk.0.x.weight": (change(load_file(made / "model.safetensors")), kind)}
        )
        plan = tensorroll.plan(path, tensorroll.Budget(type="Q4_0"), tensorroll.PlanOptions(stats=statistics.path))
        return matched(statistics, plan.tensors[name].guide.matches, open_model(path).tensor(name), False)

    return run, lambda name: statistics.read(name, statistics.shape(name))


def assert_costs(found, shares, hessian):
    """A row's error e costs share * e H e'."""
    assert_allclose(found.shares[:, None] * found.hessian[5], shares[:, None] * hessian[5], rtol=5e-3, atol=1e-12)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_some_rows_in_another_order(traced, kind):
    run, measured = traced
    assert_costs(run(lambda all: all[UP][100 + ROWS], kind), measured(UP).shares[100 + ROWS], measured(UP).hessian)


def test_rows_and_columns_in_another_order(traced):
    run, measured = traced
    found = run(lambda all: all[DOWN][np.ix_(ROWS, COLUMNS)])
    assert_costs(found, measured(DOWN).shares[ROWS], measured(DOWN).hessian[np.ix_(COLUMNS, COLUMNS)])


def test_rows_with_factors_folded_in(traced):
    run, measured = traced
    factors = np.repeat(np.float32([0.03, 1, 7, 0.5]), 64)
    assert_costs(run(lambda all: all[UP] * factors[:, None]), measured(UP).shares / factors**2, measured(UP).hessian)


def test_one_of_a_stack(traced):
    run, measured = traced
    found = run(lambda all: np.stack([all[GATE], all[UP]]), name="blk.0.x.weight#1")
    assert_costs(found, measured(UP).shares, measured(UP).hessian)


def test_two_matrices_end_to_end(traced):
    run, measured = traced
    found, both = run(lambda all: np.concatenate([all[GATE], all[UP]])), (measured(GATE), measured(UP))
    assert_allclose(found.hessian, both[0].hessian + both[1].hessian, rtol=5e-3, atol=1e-3 * found.hessian.max())
    costs = np.concatenate([one.shares * one.hessian.trace() for one in both])
    assert_allclose(found.shares * found.hessian.trace(), costs, rtol=5e-3)


def test_a_part_that_is_used_from_the_other_side(traced):
    run, measured = traced
    found, own = run(lambda all: all[UP][32:96].T), measured(UP)
    expected = np.outer(own.hessian.diagonal(), own.shares[32:96])
    assert_allclose(np.outer(found.shares, found.hessian.diagonal()), expected, rtol=5e-3)


def test_what_has_changed_is_reported_and_another_model_is_refused(cli, made, tmp_path, out, refused):
    source, asked = load_file(made / "model.safetensors"), ("--type", "Q4_0", "--stats", made / "m.stats")
    matrices = {f"blk.0.{at}.weight": (source[name], "F16") for at, name in enumerate((GATE, UP, DOWN))}
    changed = {name: (values + 0.03, kind) for name, (values, kind) in matrices.items()}
    assert "it was measured on model" in refused(converted.write(tmp_path / "in.gguf", changed), *asked)
    path = converted.write(tmp_path / "in.gguf", matrices | {"blk.0.1.weight": changed["blk.0.1.weight"]})
    said = " ".join(cli("quantize", path, *asked, "-o", out).stderr.split())
    assert "33.3% of the weights" in said and "blk.0.1.weight" in said and "blk.0.2.weight" not in said


def test_the_converted_model_gains_as_the_checkpoint_does(cli, made):
    cli("quantize", made, "--type", "F32", "-o", "full.gguf")
    for name, model in (("native", made), ("matched", "full.gguf")):
        cli("quantize", model, "--bits", 6.5, "--stats", made / "m.stats", "-o", f"{name}.gguf")
    cli("quantize", "full.gguf", "--bits", 6.5, "-o", "plain.gguf")
    native, found, plain = cli.json("eval", "native.gguf", "matched.gguf", "plain.gguf", "--against", made)["artifacts"]
    assert found["kl"] == pytest.approx(native["kl"], rel=0.05) and found["kl"] < 0.85 * plain["kl"]
