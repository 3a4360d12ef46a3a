"""mlx-lm is the judge of a folder for MLX."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import families
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, load_tokenizer
from outside import SMOL, real_model
from rolls import relative_error
from safetensors.torch import load_file

import tensorroll_cli as tensorroll
from tensorroll_cli.calibration import calibrate
from tensorroll_cli.execution import piece_writer
from tensorroll_cli.formats.group import AFFINE_NAMES

OUT, IDS, TEXT = Path("out"), list(range(5, 29)), " ".join(tiny.CORPUS[:2])
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0] * 8, "rope_theta": 50.0}
PLAIN = {
    "llama": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "attention_bias": True},
    "llama tied": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "qwen2": {"tokenizer": "qwen2", "dtype": torch.float16, "rope_parameters": families.YARN},
    "gpt2": {"n_positions": 128},
}
MODELS = {
    **PLAIN,
    **{kind: {} for kind in (*families.FAMILIES, *families.WRAPPERS, "gemma3")},
    **{kind: {} for kind in ("mixtral-stacked", "qwen3_5_moe-stacked", "gpt_oss-mxfp4", "glm4_moe-drafting")},
    "phi3 long": {"rope_parameters": LONG, "original_max_position_embeddings": 256},
    "granitemoehybrid dense": {"num_local_experts": 0, "position_embedding_type": "rope"},
    "gemma4_text experts": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlx")

    def write(name):
        return (tiny.write_model if name in PLAIN else families.write)(root / name, name.split()[0], **MODELS[name])

    return cache(write)


@pytest.fixture
def folder(cli):
    def run(model, *arguments, status=0, out="out/"):
        return cli("quantize", model, "--target", "mlx", *(arguments or ("--bits", 5)), "-o", out, status=status)

    return run


def mlx_logits(path, ids):
    """In F32, so that only the weights' own rounding is left."""
    model = load_model(Path(path))[0]
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array([ids]))[0]))


def mlx_divergence(source, path):
    ids = tiny.token_ids(source, TEXT)
    wanted, in_mlx = (
        logits[len(ids) // 2 : -1].log_softmax(-1) for logits in (families.logits(source, ids), mlx_logits(path, ids))
    )
    return float((wanted.exp() * (wanted - in_mlx)).sum(-1).mean())


def evaluated(cli, source, *paths):
    Path("text.txt").write_text(TEXT)
    return [
        artifact["kl"] for artifact in cli.json("eval", *paths, "--against", source, "--text", "text.txt")["artifacts"]
    ]


def schemes():
    stated = json.loads((OUT / "config.json").read_text())["quantization"]
    return {(scheme["bits"], scheme["group_size"]) for scheme in (stated, *stated.values()) if isinstance(scheme, dict)}


@pytest.mark.parametrize("name", MODELS)
def test_each_family_runs_as_its_source_and_comes_back(cli, folder, written, name):
    source = written(name)
    folder(source, "--type", "F32")
    assert relative_error(mlx_logits(OUT, IDS), families.logits(source, IDS)) < 1e-7
    assert load_tokenizer(OUT).eos_token_ids
    folder(source, "--bits", 7)
    assert len(schemes()) > 1 and tensorroll.verify(OUT).ok
    assert evaluated(cli, source, OUT) == pytest.approx([mlx_divergence(source, OUT)], rel=0.02)
    back, saved = families.restored(cli, OUT), families.source(source)
    assert len(back) > 0.4 * len(saved)
    for key in back.keys() & saved.keys():
        assert (back[key].shape, back[key].dtype) == (saved[key].shape, saved[key].dtype)
        assert relative_error(back[key], saved[key]) < (0.2 if saved[key].dim() > 1 else 1e-12), key
    assert all(f"{key}_blocks" in saved for key in back.keys() - saved.keys())


def test_experts_that_come_in_mxfp4_keep_every_value(cli, folder, written):
    source = written("gpt_oss-mxfp4")
    folder(source)
    back, saved = families.restored(cli, OUT), families.load(source).state_dict()
    stacks = [name for name in saved if name.endswith("_proj")]
    assert len(stacks) == 4 and all(torch.equal(back[name], saved[name].float()) for name in stacks)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_moe", "deepseek_v3", "gemma4_text experts", "gpt_oss-mxfp4"])
def test_eval_reads_what_mlx_lm_converts(cli, folder, written, name):
    """With routers and tables quantized, and norms and convolutions as it has adjusted them."""
    source = written(name)
    folder(source, "--type", "F32", out="plain")
    mlx_lm.convert("plain", "theirs", quantize=True, q_group_size=32, q_bits=5)
    assert evaluated(cli, source, "theirs") == pytest.approx([mlx_divergence(source, "theirs")], rel=0.02)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_eval_reads_its_other_modes(cli, written, mode):
    source = written("llama tied")
    mlx_lm.convert(str(source), "theirs", quantize=True, q_mode=mode)
    assert evaluated(cli, source, "theirs") == pytest.approx([mlx_divergence(source, "theirs")], rel=0.02)
    assert {tensor["format"] for tensor in cli.json("inspect", "theirs")["tensors"]} == {mode.upper(), "BF16"}


@pytest.mark.parametrize("name", AFFINE_NAMES[::2])
def test_each_type_decodes_as_mlx_does_and_beats_its_rounding(cli, folder, original, name):
    folder(original, "--type", name)
    ((bits, group),), key = schemes(), "model.layers.0.mlp.down_proj"
    stored, weight = mx.load(str(OUT / "model.safetensors")), load_file(original / "model.safetensors")[f"{key}.weight"]

    def decoded(codes, *others):
        floats = (array.astype(mx.bfloat16).astype(mx.float32) for array in others)
        return torch.from_numpy(np.array(mx.dequantize(codes, *floats, group_size=group, bits=bits)))

    ours = decoded(*(stored[f"{key}.{part}"] for part in ("weight", "scales", "biases")))
    assert relative_error(ours, families.restored(cli, OUT)[f"{key}.weight"]) < 1e-12
    theirs = decoded(*mx.quantize(mx.array(weight.numpy()), group, bits))
    assert relative_error(ours, weight) < 0.9 * relative_error(theirs, weight)


@pytest.mark.parametrize("name", ["llama tied", "gemma4_text experts", "granitemoehybrid"])
def test_statistics_help_and_the_budget_holds(cli, folder, written, monkeypatch, name):
    monkeypatch.setattr(calibrate, "LENGTH", 32)
    source, text = written(name), families.write_text(Path())
    folder(source, "--type", "3bit:32", out="plain")
    size = Path("plain/model.safetensors").stat().st_size
    assert "has nothing for" not in folder(source, "--size", size, "--text", text).stderr
    assert 0.97 * size < (OUT / "model.safetensors").stat().st_size <= size
    plain, ours = evaluated(cli, source, "plain", OUT)
    assert ours < 0.8 * plain


def test_without_statistics_two_bits_are_a_last_resort(folder, original):
    for budget, least in (3.45, 3), (3.2, 2):
        folder(original, "--bits", budget)
        assert min(bits for bits, _ in schemes()) == least


def test_it_computes_in_the_sources_type_and_generates(folder, written):
    folder(written("llama tied"))
    model, tokenizer = mlx_lm.load(str(OUT))
    assert {array.dtype for _, array in tree_flatten(model.parameters())} == {mx.uint32, mx.bfloat16}
    assert model(mx.array([IDS])).dtype == mx.bfloat16
    assert mlx_lm.generate(model, tokenizer, "The", max_tokens=4)


def test_the_stages_shards_and_a_resumed_run_agree(cli, folder, written, stopped):
    source, request = written("mixtral"), ("--bits", 6, "--split-size", "50kB")
    folder(source, "--bits", 6, out="whole")
    folder(source, *request)
    shards = sorted(OUT.glob("model-*.safetensors"))
    assert len(shards) > 3 and all(shard.stat().st_size <= 50_000 for shard in shards)
    assert evaluated(cli, source, shards[1]) == pytest.approx([mlx_divergence(source, OUT)], rel=0.02)
    cli("plan", source, "--target", "mlx", *request, "-o", "plan.json")
    cli("build-ir", "plan.json", "-o", "ir.json")
    cli("lower", "ir.json", "--backend", "cpu", "-o", "program")
    stopped(piece_writer, "write_at", 60, "run", "program", "-o", "again")
    assert tensorroll.run("program", "again").resumed_pieces > 10
    assert all((Path("again") / path.name).read_bytes() == path.read_bytes() for path in OUT.iterdir())


def test_verify_blames_a_stack_or_the_config(cli, folder, written):
    folder(written("mixtral"), "--type", "AFFINE4:32")
    Path("out.run.json").unlink()
    path = OUT / "model.safetensors"
    data = bytearray(path.read_bytes())
    length = int.from_bytes(data[:8], "little")
    stack = "model.layers.1.block_sparse_moe.switch_mlp.up_proj"
    data[8 + length + json.loads(data[8 : 8 + length])[f"{stack}.biases"]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(data)
    tiny.edit_json(OUT / "config.json", quantization={"bits": 3})
    said = cli("verify", OUT, status=1).stderr
    assert f"{stack}.weight" in said and "config.json has changed" in said
    assert "use the config that belongs" in cli("inspect", OUT, status=2).stderr


def test_a_short_plan_and_settings(cli, folder, written):
    plan = {"model.layers.0.mlp.up_proj.weight": {"decision": "QUANTIZE", "cost_params": {"bits": 3}}}
    Path("plan.json").write_text(json.dumps({"plan_version": 1, "target": "mlx", "tensors": plan}))
    cli("run", "plan.json", "--model", written("llama"), "-o", OUT)
    assert schemes() == {(3, 64)} and mlx_logits(OUT, IDS).isfinite().all()
    folder(written("mixtral"), "--bits", 9, "--formats", "affine8*", "--set", "switch_mlp.down=2bit:32")
    assert {bits for bits, _ in schemes()} == {2, 8}


def test_what_is_refused(cli, folder, written):
    for name, cause in (("Q4_K", "MLX has no format"), ("AFFINE7", "2, 3, 4, 5, 6 or 8 bits"), ("INT4", "AFFINE2")):
        assert cause in folder(written("llama"), "--type", name, status=2).stderr
    for out in "m.gguf", "m.safetensors":
        assert "--target mlx" in cli("quantize", written("llama"), "--type", "4bit", "-o", out, status=2).stderr
    assert "--bits 4" in folder(written("llama"), "--type", 4, status=2).stderr and not OUT.exists()
    assert "computes in F32" in folder(written("llama tied"), "--type", "F16").stderr
    folder(written("llama"))
    assert "already quantized (MLX)" in cli("quantize", OUT, "--bits", 6, "-o", "m.gguf", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("qwen3_moe", {"rope_parameters": families.YARN}, "no yarn RoPE"),
        ("qwen3", {"rope_parameters": families.YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ("qwen3", {"rope_parameters": families.YARN | {"mscale": 0.7}}, "mscale"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("glm4_moe", {"num_experts_per_tok": 1}, "norm_topk_prob"),
        ("gpt2", {"n_inner": 128}, "n_inner"),
        ("phi3", {"rope_parameters": LONG | {"attention_factor": 0.8}}, "attention_factor"),
        ("gpt_oss", {"rope_parameters": families.YARN | {"truncate": False}}, "truncate"),
    ],
)
def test_what_mlx_lm_computes_otherwise_is_refused(folder, tmp_path, kind, settings, said):
    source = (tiny.write_model if kind in PLAIN else families.write)(tmp_path / "model", kind, **settings)
    assert said in folder(source, "--type", "8bit:32", status=2).stderr


STRETCHED = LONG | {"short_factor": [1.0 + pair / 8 for pair in range(8)], "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("kind", "settings", "context"),
    [
        ("mistral", {"sliding_window": 12}, 12),
        ("ministral3", {"sliding_window": 12}, 12),
        ("phi3", {"rope_parameters": STRETCHED}, 16),
        ("phi3", {"rope_parameters": STRETCHED | {"attention_factor": 1.5**0.5}, "sliding_window": 10}, 8),
        ("phi3", {"rope_parameters": LONG | {"factor": 2048.0, "attention_factor": 2.0}}, 256),
    ],
)
def test_it_is_the_source_within_the_context_that_it_states(folder, tmp_path, kind, settings, context):
    original = {"original_max_position_embeddings": 16} if kind == "phi3" else {}
    source = families.write(tmp_path / "model", kind, **deepcopy(settings), **original)
    assert (f"a context of {context} tokens" in folder(source, "--type", "F32").stderr) == (context < 256)
    assert json.loads((OUT / "config.json").read_text())["max_position_embeddings"] == context
    assert mlx_lm.load(str(OUT))[1].encode("the")
    for ids in IDS[:4], list(range(5, 5 + context)):
        assert relative_error(mlx_logits(OUT, ids), families.logits(source, ids)) < 1e-7


@pytest.mark.parametrize(
    ("name", "readable"),
    [
        ("llama tied", True),
        ("gemma4_text", True),
        ("gpt2", False),
        ("mixtral", False),
        ("qwen3_5_text", False),
        ("granitemoehybrid dense", False),
        ("gemma4_text experts", False),
        ("gpt_oss", False),
    ],
)
def test_floats_that_mlx_lm_saved_are_the_source_or_refused(cli, folder, written, name, readable):
    source = written(name)
    folder(source, "--type", "F32", out="plain")
    mlx_lm.convert("plain", "theirs")
    said = cli("quantize", "theirs", "--type", "F32", "-o", "m.gguf", status=0 if readable else 2).stderr
    assert evaluated(cli, source, "m.gguf")[0] < 1e-6 if readable else "MLX" in said


def test_a_vision_model_that_mlx_lm_saved_is_no_folder_for_vllm(cli, written):
    mlx_lm.convert(str(written("mistral3")), "theirs")
    asked = ("--target", "compressed-tensors", "--type", "INT8", "-o", "out")
    assert "saved by MLX" in cli("quantize", "theirs", *asked, status=2).stderr


def test_eval_reads_its_mixed_recipes(cli, written):
    source = written("llama tied")
    mlx_lm.convert(str(source), "theirs", quantize=True, quant_predicate="mixed_3_6")
    assert evaluated(cli, source, "theirs") == pytest.approx([mlx_divergence(source, "theirs")], rel=0.02)


def test_a_real_model(folder):
    real_model(SMOL)
    folder(SMOL, "--bits", 5.5)
    model, tokenizer = mlx_lm.load(str(OUT))
    model.set_dtype(mx.float32)
    assert mlx_lm.generate(model, tokenizer, "Paris is the capital of", max_tokens=1) == "France"
