"""Which of the narrowest formats the planner offers, and to which tensors."""

import families
import numpy as np
import pytest
import tiny
from outside import formats, weights

from tensorroll_cli import Budget, PlanOptions, plan
from tensorroll_cli.formats import FORMATS

EMBEDDING = "token_embd.weight"


def offered(model, bits, **options):
    made = plan(model, Budget(bits=bits), PlanOptions(**options))
    return {one.format for entry in made.tensors.values() for one in entry.candidates}


@pytest.mark.parametrize("bits", [1.9, 2.3, 3])
def test_budgets_below_q2_k_are_filled(cli, model, out, bits):
    (made,) = cli.json("quantize", model, "--bits", bits, "-o", out)["artifacts"]
    assert 0.99 * bits <= made["bits_per_weight"] <= bits
    assert any(name.startswith(("IQ1", "IQ2", "IQ3")) for name in formats(out).values())


def test_slow_formats_are_tried_only_near_the_budget_or_on_request(model):
    assert {"IQ1_S", "IQ2_XS", "IQ3_S"} <= offered(model, 2.2)
    assert {name for name in offered(model, 3.9) if FORMATS[name].coding == "codewords"} == {"IQ3_XXS", "IQ3_S"}
    assert not any(FORMATS[name].coding == "codewords" for name in offered(model, 5))
    assert "IQ1_S" in offered(model, 5, formats=["IQ1_S,Q8_0"])


def test_few_bits_without_statistics_get_a_warning(cli, model, out, tmp_path):
    assert "seldom usable" in cli("quantize", model, "--type", "IQ2_XS", "-o", out).stderr
    assert "seldom usable" not in cli("quantize", model, "--type", "IQ2_S", "-o", out).stderr
    text = families.write_text(tmp_path)
    assert "seldom usable" not in cli("quantize", model, "--type", "IQ2_XS", "--text", text, "-o", out).stderr


def test_ternary_weights_are_stored_exactly_in_the_fewest_bytes(cli, model, out):
    tiny.edit_weights(model, tiny.make_ternary)
    said = cli("quantize", model, "--bits", 3, "-o", out).stderr
    assert "no CUDA kernels for TQ1_0" in said and "seldom usable" not in said
    found = formats(out)
    assert {found[name] for name in found if name.startswith("blk.") and "norm" not in name} == {"TQ1_0"}
    source = families.source(model)["model.layers.1.mlp.down_proj.weight"]
    assert np.array_equal(weights(out)["blk.1.ffn_down.weight"], source)


def test_other_weights_are_never_made_ternary(cli, model, out):
    assert not offered(model, 2) & {"TQ1_0", "TQ2_0"}
    assert "not ternary" in cli("quantize", model, "--type", "TQ2_0", "-o", out).stderr
    assert set(formats(out).values()) == {"IQ2_XXS", "F32"}
    assert "not ternary" in cli("quantize", model, "--bits", 4, "--set", "up_proj=TQ1_0", "-o", out, status=2).stderr


def test_an_embedding_gets_no_format_that_cuda_cannot_look_up(cli, model, out):
    assert "cannot look up" in cli("quantize", model, "--type", "NVFP4", "-o", out).stderr
    assert [name for name, format in formats(out).items() if format not in ("NVFP4", "F32")] == [EMBEDDING]
