"""The roll container from `quantize` to `restore`."""

import json
import shlex

import numpy as np
import pytest
import roll_reader
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from rolls import normal, oddities, relative_error, restored, save, structured
from safetensors import safe_open
from safetensors.torch import load_file

import tensorroll_cli as tensorroll

TENSORS = structured()


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source.safetensors", TENSORS, {"format": "pt", "note": 'caf\u00e9 "x"'})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.roll.safetensors"


def planned(cli, source, *arguments):
    cli("plan", source, *arguments, "-o", path := source.with_name("plan.json"))
    return json.loads(path.read_text())


def leaves(entry):
    return [leaf for half in entry["halves"] for leaf in leaves(half)] if "halves" in entry else [entry]


def test_each_decision_wins_where_it_should_and_loses_what_was_planned(cli, source, out):
    plan = planned(cli, source, "--bits", 3)
    found = {name: [leaf["decision"] for leaf in leaves(entry)] for name, entry in plan["tensors"].items()}
    rotated = found.pop("plain")[0], found["doubled"].pop(0), found["half_empty"].pop(0)
    assert set(rotated) <= {"QUANTIZE", "QUANTUM-ENCODED"} and plan["target"] == "roll"
    assert found == {
        "twin": ["MERGED"],
        "low_rank": ["FACTORIZE"],
        "nearly_low_rank": ["RECONSTRUCTED"],
        "spiky": ["RECONSTRUCTED"],
        "sparse": ["PRUNED"],
        "zeros": ["PRUNED"],
        "uneven": ["ROUTED"],
        "doubled": ["MERGED"],
        "half_empty": ["PRUNED"],
        "bias": ["PRESERVE"],
    }
    cli("run", "plan.json", "-o", out)
    assert 0.99 * plan["budget_bytes"] < out.stat().st_size <= plan["bytes"] <= plan["budget_bytes"]
    back = restored(cli, out)
    for name, entry in plan["tensors"].items():
        loss = relative_error(back[name], TENSORS[name]) * (0.75 * TENSORS[name].size / plan["weights"] + 0.25 / 8)
        assert loss == pytest.approx(plan["tensors"][entry.get("twin", name)]["loss"], rel=0.2, abs=1e-9), name
    for name, values in roll_reader.read(out).items():
        assert_allclose(back[name], values, atol=1e-5 * np.abs(values).max())
    for shown in (cli("inspect", path).stdout for path in ("plan.json", out)):
        assert "`- [96:192, :]" in shown and all(f"  {name} " in shown for name in ("FACTORIZE", "ROUTED", "MERGED"))
    assert cli.json("inspect", out)["decisions"]["MERGED"] == {
        "leaves": 2,
        "weights": 73728,
        "bytes": 0,
        "saved": 294912,
    }


def test_the_stages_give_the_bytes_of_quantize_on_any_threads_and_instructions(cli, source, out, built, monkeypatch):
    expected = built(source, "--bits", 4, "--threads", 3)
    monkeypatch.setenv("TENSORROLL_INSTRUCTION_SET", "plain")
    planned(cli, source, "--bits", 4, "--threads", 1)
    cli("build-ir", "plan.json", "-o", "ir.json")
    cli("lower", "ir.json", "-o", "program")
    cli("run", "program", "-o", out)
    assert out.read_bytes() == expected and str(source.parent).encode() not in expected
    assert "contradicts" in cli("run", "program", "-o", "m.gguf", status=2).stderr


@pytest.mark.parametrize(
    "budget", ["--bits=16", "--type=Q4_K", "--type=INT5:1x4x3x3", "--type=FP8", "--type=TCQ5", "--type=BF16"]
)
def test_every_name_shape_and_dtype_comes_back(cli, tmp_path, out, budget):
    tensors = oddities()
    cli("quantize", save(tmp_path / "odd.safetensors", tensors, {"format": "pt", "k": "v"}), budget, "-o", out)
    back = restored(cli, out)
    assert {name: (t.shape, t.dtype) for name, t in back.items()} == {
        name: (t.shape, t.dtype) for name, t in tensors.items()
    }
    for name, values in tensors.items():
        lossy = name in list(tensors)[:6]
        assert relative_error(back[name], values) < 0.007 if lossy else torch.equal(back[name], values), name
    for name, values in roll_reader.read(out).items():
        assert_allclose(back[name].double(), values, rtol=0.004, atol=1e-5)
    with safe_open(out, "pt") as container, safe_open(tmp_path / "restored.safetensors", "pt") as plain:
        assert plain.metadata() == {"format": "pt", "k": "v"} and container.metadata()["k"] == "v"
        assert torch.equal(container.get_tensor("flags"), tensors["flags"])
    assert "[b]/../'<script>" in cli("inspect", out).stdout and cli.json("verify", out)["ok"]


def test_a_large_tensor_goes_in_bands(cli, tmp_path, out, monkeypatch):
    monkeypatch.setattr("tensorroll_cli.planning.roll.planner.BAND_WEIGHTS", 30000)
    monkeypatch.setattr("tensorroll_cli.sources.scan.CHUNK_WEIGHTS", 1 << 14)
    values = normal(101, 7, 128) * np.float32([1, 0.01]).repeat(64)
    plan = planned(cli, save(tmp_path / "big.safetensors", {"w": values}), "--bits", 5, "--axis", -1, "--depth", 2)
    assert len(leaves(plan["tensors"]["w"])) >= 8 and plan["tensors"]["w"]["halves"][0]["halves"][0]["axis"] == 2
    cli("run", "plan.json", "-o", out)
    assert relative_error(restored(cli, out)["w"], values) < 2e-4


def test_the_options(cli, source):
    def every(*arguments):
        plan = planned(cli, source, *arguments)
        return [
            leaf for name, entry in plan["tensors"].items() for leaf in leaves(entry) if name not in ("bias", "twin")
        ]

    assert "circuit" not in {leaf.get("rotation") for leaf in every("--bits", 4, "--quantum-policy", "off")}
    forced = every("--bits", 4, "--quantum-policy", "force", "--shots", 99, "--seed", 5, "--depth", 0)
    assert {(leaf["decision"], leaf["cost_params"]["shots"], leaf["cost_params"]["seed"]) for leaf in forced} == {
        ("QUANTUM-ENCODED", 99, 5)
    }
    assert {leaf.get("cost_params", {}).get("rank") for leaf in every("--bits", 4, "--rank", 5)} == {None, 5}
    chosen = every("--bits", 5, "--formats", "int3,Q6_K", "--set", "spiky=FP8")
    assert {leaf.get("format") for leaf in chosen} == {None, "INT3", "Q6_K", "FP8"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 10kB", "smallest possible file"),
        ("--bits 4 --axis 2", "no tensor has that axis"),
        ("--bits 4 --depth -1", "--depth -1"),
        ("--bits 4 --rank 0", "--rank 0"),
        ("--bits 4 --quantum-policy always", "off, auto and force"),
        ("--bits 4 --set nothing=INT4", "matches no tensor"),
        ("--type INT9", "INT2 to INT8"),
    ],
)
def test_bad_requests(source, refused, arguments, message):
    assert message in refused(source, *arguments.split())


def test_gguf_refuses_what_only_the_container_holds(cli, original):
    assert "--target roll" in cli("quantize", original, "--bits", 5, "--rank", 2, "-o", "m.gguf", status=2).stderr
    assert "roll container" in cli("quantize", original, "--type", "INT4", "-o", "m.gguf", status=2).stderr


def test_non_finite_and_huge_values(cli, tmp_path, out, refused):
    tensors = {"bad": normal(64, 64), "huge": normal(64, 64, seed=1), "large": normal(256, 256, seed=2)}
    tensors["bad"][3, 4], tensors["huge"][0, 0], tensors["large"][0, 0] = np.nan, 1e30, 1e6
    source = save(tmp_path / "m.safetensors", tensors | {"other": normal(256, 256, seed=3)})
    assert "bad: 1 of its values are NaN" in refused(source)
    cli("quantize", source, "--bits", 7, "--set", "bad=F32", "-o", out)
    back = restored(cli, out)
    assert all(back[name].numpy().tobytes() == tensors[name].tobytes() for name in ("bad", "huge"))
    assert relative_error(back["large"][1:], tensors["large"][1:]) < 0.03


def test_damage_is_refused_by_name(cli, source, out, built):
    whole = built(source, "--bits", 4)
    out.with_name(f"{out.name}.run.json").unlink()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for data, message in (
        (flipped, "do not match their checksums"),
        (whole[:-1], "cut short"),
        (whole + b"\0", "belong to no tensor"),
        (whole.replace(b"TCQ", b"TCR", 1), "header does not match"),
    ):
        out.write_bytes(data)
        assert message in cli("verify", out, status=1).stderr
        assert message in (said := cli("restore", out, "-o", "x.safetensors", status=2).stderr) and out.name in said
    out.write_bytes(whole.replace(b'roll_version\\":1', b'roll_version\\":3'))
    assert all(
        "upgrade tensorroll" in cli(*words, status=2).stderr
        for words in (("inspect", out), ("restore", out, "-o", "x"))
    )
    assert "none of our checksums" in cli("restore", source, "-o", "x.safetensors", status=2).stderr
    assert not list(out.parent.glob("x*"))


def test_a_container_is_no_checkpoint_and_may_lie_beside_its_own(cli, source, out):
    for _ in range(2):
        cli("quantize", source.parent, "--bits", 4, "-o", out)
    assert "roll container" in cli("quantize", out, "--bits", 3, "-o", "again.safetensors", status=2).stderr
    assert "is the input" in cli("restore", out, "-o", out, status=2).stderr


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
@pytest.mark.parametrize(
    "settings",
    [{"model_type": "gpt2"}, {"dtype": torch.bfloat16, "tie_word_embeddings": False, "attention_bias": True}],
)
def test_transformers_loads_what_is_restored(cli, tmp_path, name, settings):
    folder = tiny.write_model(tmp_path / "model", **settings)
    if "dtype" in settings:
        tiny.edit_weights(folder, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    before, load = load_file(folder / "model.safetensors"), transformers.AutoModelForCausalLM.from_pretrained
    expected = load(folder, dtype=torch.float32)(tokens := torch.arange(30)[None]).logits
    cli("quantize", folder, "--type", "Q8_0", "-o", name)
    cli("restore", name, "-o", folder / "model.safetensors", "--force")
    after = load_file(folder / "model.safetensors")
    assert {name: (t.shape, t.dtype) for name, t in after.items()} == {
        name: (t.shape, t.dtype) for name, t in before.items()
    }
    assert 0 < relative_error(load(folder, dtype=torch.float32)(tokens).logits.detach(), expected.detach()) < 0.002
    assert cli.json("verify", folder / "model.safetensors")["ok"]


def test_the_operator():
    values, budget = TENSORS["half_empty"], tensorroll.Budget(bits=3)
    assert tensorroll.TensorRoll(values, 0, 1, None, "off").plan(budget).halves[1].decision == "PRUNED"
    assert tensorroll.TensorRoll(values, depth=0).plan(budget).halves is None
    assert 0 < relative_error(tensorroll.TensorRoll(values).apply(budget), values) < 0.001


def test_a_pinned_tensor_does_not_excuse_worse_choices(tmp_path):
    source = save(tmp_path / "abc.safetensors", {name: normal(128, 256, seed=ord(name)) for name in "abc"})
    plans = [
        tensorroll.plan(source, tensorroll.Budget(bits=bits), tensorroll.PlanOptions(set=["c=INT4"])) for bits in (8, 9)
    ]
    smaller, larger = (plan.tensors["a"].loss + plan.tensors["b"].loss for plan in plans)
    assert larger <= smaller


def test_a_huge_outlier_spares_the_other_values():
    values = normal(128, 256)
    values[3, 4] = 1e8
    found = tensorroll.TensorRoll(values).apply(tensorroll.Budget(bits=6))
    assert found[3, 4] == 1e8 and relative_error(found[4:], values[4:]) < 1e-3


@pytest.mark.parametrize("scale", [1e-15, 1e-23, 1e-30])
def test_vanishingly_small_values_in_the_trellis(scale):
    values = normal(64, 256) * np.float32(scale)
    assert relative_error(tensorroll.TensorRoll(values).apply(tensorroll.Budget(type="TCQ4")), values) < 0.01


def test_scales_of_a_quantized_checkpoint_are_not_quantized_again(cli, tmp_path, out):
    source = save(tmp_path / "m.safetensors", {"l.qweight": np.ones((8, 8), np.int32), "l.scales": normal(64, 64)})
    assert "already quantized" in cli("quantize", source, "--bits", 8, "-o", out, status=2).stderr


def test_odd_names_in_remedies_and_outputs(cli, tmp_path, out):
    source = save(tmp_path / "m.safetensors", {"a(1)[0]'": normal(8, 8) * np.nan, "": normal(64, 64)})
    remedy = cli("quantize", source, "--bits", 9, "-o", out, status=2).stderr.partition("as it is with ")[2]
    cli("quantize", source, "--bits", 9, *shlex.split(remedy), "-o", out)
    assert restored(cli, out).keys() == {"a(1)[0]'", ""}


@pytest.mark.parametrize("entry", [{"decision": "ROUTED", "format": "INT8"}, {"decision": "QUANTIZE"}])
def test_groups_are_never_ignored_or_preferred_silently(cli, source, out, tmp_path, entry):
    (tmp_path / "plan.json").write_text(json.dumps({"plain": entry | {"groups": [{"rows": 192, "format": "INT2"}]}}))
    assert "`groups`" in cli("run", "plan.json", "--model", source, "-o", out, status=2).stderr


def test_among_many_tensors_halves_are_measured_where_they_are_unlike(cli, tmp_path):
    columns = np.exp(2 * normal(256, seed=1))
    unlike = np.concatenate([normal(96, 256, seed=2) * columns, normal(96, 256, seed=3) * columns[::-1]])
    tensors = {f"plain.{seed}": normal(64, 256, seed=seed) for seed in range(17)} | {"unlike": unlike}
    tensors |= {name: TENSORS[name] for name in ("doubled", "half_empty")}
    plan = planned(cli, save(tmp_path / "many.safetensors", tensors), "--bits", 4)
    assert {name for name, entry in plan["tensors"].items() if "halves" in entry} == {"unlike", "doubled", "half_empty"}
    assert 0.99 < plan["bytes"] / plan["budget_bytes"] <= 1


def test_blocks_straddle_rows_only_where_that_gains(cli, tmp_path):
    """Both have unlike columns, and 1,021 rows make no whole blocks. In one, a first stage evens the columns out."""
    noise = normal(1021, 384)
    sizes = np.geomspace(1, 30, 384, dtype=np.float32)
    tensors = {"shifted": noise + 0.3 * sizes * normal(1, 384, seed=1), "scaled": noise * sizes}
    plan = planned(cli, save(tmp_path / "source.safetensors", tensors), "--bits", 4.2, "--depth", 0)
    assert {name: entry["balance"] for name, entry in plan["tensors"].items()} == {
        "shifted": "columns",
        "scaled": "rows",
    }
