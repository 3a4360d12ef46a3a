"""transformers is the judge of a compressed-tensors folder."""

import json
import re
import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from outside import SMOL, real_model
from rolls import relative_error, restored
from safetensors.torch import load_file
from sources.test_fp8 import BLOCKS, to_fp8

import tensorroll_cli as tensorroll
from tensorroll_cli.calibration import calibrate
from tensorroll_cli.execution import piece_writer

TARGET, OUT = ("--target", "compressed-tensors"), Path("out")
TOKENS = torch.arange(5, 45)[None]


@pytest.fixture
def folder(cli):
    def run(model, *arguments, status=0, out="out/"):
        return cli("quantize", model, *TARGET, *(arguments or ("--bits", 7)), "-o", out, status=status)

    return run


def loaded(path):
    dtype = torch.bfloat16 if "fp4" in (path / "config.json").read_text() else "auto"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, dtype=dtype)
    assert not any(report.values()), report
    model(TOKENS)  # It unpacks on first use.
    return model.requires_grad_(False)


def assert_loads_as_restored(cli, source):
    ours, theirs = restored(cli, OUT.absolute()), loaded(OUT).state_dict()
    assert {name: (t.shape, t.dtype) for name, t in ours.items()} == {
        name: (t.shape, t.dtype) for name, t in load_file(source / "model.safetensors").items()
    }
    assert max(relative_error(theirs[name], ours[name].to(theirs[name].dtype)) for name in ours) < 1e-9
    return ours


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def schemes():
    groups = json.loads((OUT / "config.json").read_text())["quantization_config"]["config_groups"].values()
    return {target: json.dumps(group["weights"]) for group in groups for target in group["targets"]}


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("W4A16", 0.013),
        ("int4:channel", 0.015),
        ("INT8:64", 4e-05),
        ("FP8", 0.0008),
        ("BF16", 4e-06),
        ("INT2", 0.15),
        ("INT3:64", 0.05),
        ("INT5:channel", 0.004),
        ("INT6:128", 0.0008),
        ("INT7", 0.00015),
        ("NVFP4", 0.01),
        ("mxfp4", 0.016),
    ],
)
def test_each_type(cli, folder, original, name, most):
    folder(original, "--type", name)
    source, quantized = load_file(original / "model.safetensors"), assert_loads_as_restored(cli, original)
    assert most / 3 < max(relative_error(quantized[name], source[name]) for name in source) < most


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "intermediate_size": 172},
        {"model_type": "qwen2", "tokenizer": "qwen2", "dtype": torch.float16, "tie_word_embeddings": False},
        {"model_type": "qwen3", "tokenizer": "qwen2", "head_dim": 32, "tie_word_embeddings": True},
        {"model_type": "mistral", "tokenizer": "sentencepiece-json", "dtype": torch.bfloat16},
    ],
)
def test_a_mix_fits_its_budget_and_fused_modules_share_a_scheme(cli, folder, tmp_path, settings):
    source = tiny.write_model(tmp_path / "model", **settings)
    folder(source, "--bits", 10.5 if "intermediate_size" in settings else 7)
    weights = sum(tensor.numel() for tensor in assert_loads_as_restored(cli, source).values())
    assert (OUT / "model.safetensors").stat().st_size * 8 / weights <= (10.5 if "intermediate_size" in settings else 7)
    by_module = schemes()
    assert len(set(by_module.values())) > 1
    for layer in range(2):
        for fused in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
            assert len({by_module[f"model.layers.{layer}.{name}_proj"] for name in fused}) == 1
    assert all((OUT / path.name).read_bytes() == path.read_bytes() for path in source.glob("tokenizer*"))


def test_other_widths_come_only_when_they_are_named(folder, original):
    def widths():
        return {json.loads(scheme)["num_bits"] for scheme in schemes().values()}

    assert "vLLM" not in folder(original, "--bits", 6).stderr and widths() == {4, 8}
    assert "--formats 'INT*'" in folder(original, "--bits", 4.5, status=2).stderr
    assert "need vLLM 0.36" in folder(original, "--bits", 4.5, "--formats", "INT*").stderr and widths() - {4, 8}
    assert "matches no format" in folder(original, "--bits", 6, "--formats", "INT9*", status=2).stderr


@pytest.mark.parametrize(
    ("name", "instead"), [("INT3", None), ("MXFP4", None), ("FP8", 8), ("NVFP4", 4), ("INT4:channel", 4)]
)
def test_experts_get_only_what_the_runtimes_load(cli, folder, tmp_path, name, instead):
    source = families.write(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64)
    said = folder(source, "--type", name).stderr
    experts = next(json.loads(scheme) for target, scheme in schemes().items() if "experts" in target)
    assert ("instead of" in said) == bool(instead)
    assert not instead or (experts["num_bits"], experts["type"], experts["strategy"]) == (instead, "int", "group")
    ours = restored(cli, OUT.absolute())["model.layers.1.mlp.experts.2.down_proj.weight"]
    assert relative_error(loaded(OUT).model.layers[1].mlp.experts.down_proj[2], ours) < 1e-5  # It rounds to BF16.
    if instead:
        assert "experts" in folder(source, "--type", "INT8", "--set", f"experts={name}").stderr


@pytest.mark.parametrize("name", ["INT3", "NVFP4", "MXFP4"])
def test_eval_reads_them_without_our_header(cli, folder, original, name):
    folder(original, "--type", name)
    tiny.edit_weights(shutil.copytree(OUT, Path("theirs")), lambda tensors: None)
    text = families.write_text(Path())
    ours, theirs = cli.json("eval", OUT, "theirs", "--against", original, "--text", text)["artifacts"]
    assert ours["kl"] == theirs["kl"] > 0


def test_set_moves_a_whole_fused_set_and_a_plan_cannot_part_it(cli, folder, original):
    folder(original, "--type", "INT4", "--set", r"0\.self_attn\.k_proj=FP8")
    assert {name for name, scheme in schemes().items() if "float" in scheme} == {
        f"model.layers.0.self_attn.{name}_proj" for name in "qkv"
    }
    assert_loads_as_restored(cli, original)
    plan = {"model.layers.0.mlp.up_proj.weight": {"decision": "QUANTIZE", "cost_params": {"bits": 4}}}
    Path("plan.json").write_text(json.dumps({"plan_version": 1, "target": TARGET[1], "tensors": plan}))
    assert "vLLM fuses" in cli("run", "plan.json", "--model", original, "-o", "other", status=2).stderr


def test_the_embedding_is_fp8_only_when_that_is_named(folder, original):
    def embedding():
        return load_file(OUT / "model.safetensors")["model.embed_tokens.weight"].dtype

    assert "widen" not in folder(original, "--bits", 5.2).stderr and embedding() == torch.bfloat16
    assert "from 106.50 kB to 425.98 kB" in folder(original, "--bits", 5, "--formats", "INT4*,FP8").stderr
    assert embedding() == torch.float8_e4m3fn
    assert "cannot be packed" in folder(original, "--bits", 2.5, status=2).stderr
    assert "it can be FP8, F16" in folder(original, "--bits", 6, "--set", "embed_tokens=INT4", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "rows", "gpus", "said"),
    [
        ("mistral", 768, 8, "1, 2, 4 or 8 GPUs"),
        ("mistral", 64 * 9, 2, "has rows of 576"),
        ("qwen3_moe", 384, 4, "1, 2 or 4 GPUs"),
    ],
)
def test_groups_split_over_as_many_gpus_as_the_rows_allow(folder, tmp_path, kind, rows, gpus, said):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1, "intermediate_size": rows}
    source = families.write(tmp_path / "model", kind, **sizes, moe_intermediate_size=rows)
    assert said in folder(source, "--bits", 7.5, "--set", "lm_head=INT4").stderr
    scales = load_file(OUT / "model.safetensors")
    groups = {values.shape[1] for name, values in scales.items() if re.search(r"(o|down)_proj.weight_scale", name)}
    assert groups - {1} and all(count == 1 or count % gpus == 0 for count in groups)
    assert ("1 GPU only" in folder(source, "--type", "INT4:64").stderr) == (rows == 576)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("granitemoe", {}),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}),
        ("qwen3_moe", {"moe_intermediate_size": 24}),
    ],
)
def test_experts_never_stay_floats_unasked(folder, tmp_path, kind, settings):
    source = families.write(tmp_path / "model", kind, **settings)
    for budget in ("--type", "INT4"), ("--bits", 30):
        assert "floats" in folder(source, *budget, status=2).stderr
    folder(source, "--type", "BF16")


def test_what_is_copied_from_fp8_is_bf16(folder, tmp_path):
    source = families.write(tmp_path / "model", "glm4_moe-drafting", dtype=torch.bfloat16)
    _, plain = to_fp8(source, tmp_path / "plain", BLOCKS, (48, 40))
    folder(source, "--type", "INT8")
    name = "model.layers.2.mlp.experts.0.up_proj.weight"
    torch.testing.assert_close(families.source(OUT)[name], families.source(plain)[name].bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_names_that_would_not_load_are_put_right(cli, folder, tmp_path, kind):
    source = families.write(tmp_path / "model", kind, tie_word_embeddings=False)
    wanted = families.logits(source, TOKENS[0].tolist())
    tiny.edit_weights(source, families.nest_names)
    folder(source, "--type", "INT8")
    cli("quantize", source, "--type", "INT8", "-o", "roll.safetensors")
    cli("restore", "roll.safetensors", "-o", "back/")
    for path in OUT, Path("back"):
        model, report = families.load(path, output_loading_info=True, dtype=torch.float32)
        assert not any(report.values())
        assert relative_error(model(TOKENS).logits[0].detach(), wanted) < 0.05
    scores = cli.json("eval", OUT, "--against", source, "--text", families.write_text(tmp_path))
    assert scores["artifacts"][0]["kl"] < 0.05


@pytest.mark.parametrize(("tied", "equal"), [(True, True), (False, True), (True, False)])
def test_a_head_is_stored_only_where_it_differs(cli, folder, model, tied, equal):
    if equal:
        tiny.edit_weights(model, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    tiny.edit_json(model / "config.json", tie_word_embeddings=tied)
    folder(model, "--type", "INT8")
    assert any(name.startswith("lm_head") for name in load_file(OUT / "model.safetensors")) != equal
    assert relative_error(loaded(OUT).lm_head.weight, load_file(model / "model.safetensors")["lm_head.weight"]) < 1e-4


def test_statistics_help_and_eval_agrees_with_transformers(cli, folder, original, monkeypatch):
    monkeypatch.setattr(calibrate, "LENGTH", 32)
    text = " ".join(tiny.CORPUS[:4])
    Path("text.txt").write_text(text)
    folder(original, "--type", "INT4", out="plain")
    folder(original, "--type", "INT4", "--text", "text.txt")
    plain, ours = cli.json("eval", "plain", "out", "--against", original, "--text", "text.txt")["artifacts"]
    tokens = torch.tensor([tiny.token_ids(original, text)])
    with torch.no_grad():
        source, quantized = (
            loaded(path)(tokens).logits[0, tokens.shape[1] // 2 : -1].log_softmax(-1) for path in (original, OUT)
        )
    assert ours["kl"] == pytest.approx(float((source.exp() * (source - quantized)).sum(-1).mean()), rel=1e-3)
    assert ours["kl"] < 0.8 * plain["kl"]


def test_the_stages_shards_and_a_resumed_run_agree(cli, folder, original, stopped):
    request = ("--bits", 6, "--split-size", "300kB", "--metadata", "owner=Zo\u00eb")
    folder(original, *request)
    shards = sorted(OUT.glob("model-*.safetensors"))
    assert len(shards) > 3 and all(shard.stat().st_size <= 300_000 for shard in shards)
    assert_loads_as_restored(cli, original)
    cli("plan", original, *TARGET, *request, "-o", "plan.json")
    cli("build-ir", "plan.json", "-o", "ir.json")
    cli("lower", "ir.json", "--backend", "cpu", "-o", "program")
    stopped(piece_writer, "write_at", 20, "run", "program", "-o", "again")
    assert not Path("again").exists() and tensorroll.run("program", "again").resumed_pieces > 5
    assert contents(Path("again")) == contents(OUT)
    folder(original)
    assert [path.name for path in OUT.glob("model*")] == ["model.safetensors"]


def test_a_shard_stands_for_its_folder_and_a_missing_one_is_named(cli, folder, original):
    folder(original, "--bits", 6, "--split-size", "300kB")
    first, second, *_ = sorted(OUT.glob("model-*.safetensors"))
    assert cli.json("inspect", second) == cli.json("inspect", OUT)
    assert cli.json("verify", second) == cli.json("verify", OUT)
    assert restored(cli, second).keys() == restored(cli, OUT).keys()
    second.rename("alone.safetensors")
    assert "give that folder" in cli("restore", "alone.safetensors", "-o", "back.safetensors", status=2).stderr
    for path in (OUT, first):
        assert f"{second.name} is missing" in cli("verify", path, status=1).output
        for command in (("inspect", path), ("restore", path, "-o", "back.safetensors")):
            assert f"{second.name} is missing" in cli(*command, status=2).stderr


@pytest.mark.parametrize(
    ("name", "blamed"),
    [("model.safetensors", "embed_tokens"), ("config.json", "config.json"), ("tokenizer.json", "tokenizer.json")],
)
def test_verify_notices_any_file(cli, folder, original, name, blamed):
    folder(original)
    Path("out.run.json").unlink()
    assert tensorroll.verify(OUT).ok
    data = (OUT / name).read_bytes()
    (OUT / name).write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert blamed in cli("verify", OUT, status=1).stderr


def test_folders_and_models_that_are_refused(cli, folder, model, tmp_path):
    before = contents(model)
    for holding_it in (model, tmp_path):
        assert "input" in folder(model, out=holding_it, status=2).stderr
    folder(model)
    assert "quantized" in cli("quantize", OUT, "--bits", 6, "-o", "m.gguf", status=2).stderr
    shutil.copy(model / "config.json", OUT / "notes.json")
    assert "notes.json" in folder(model, status=2).stderr and (OUT / "notes.json").exists()
    assert "name a folder" in folder(model, out="m.gguf", status=2).stderr
    assert "no format 'Q4_K'" in folder(model, "--type", "Q4_K", out="new", status=2).stderr
    assert "Conv1D" in folder(tiny.write_model(tmp_path / "gpt2", "gpt2"), out="new", status=2).stderr
    assert contents(model) == before and not list(tmp_path.glob("new*"))


def test_a_real_model(folder):
    real_model(SMOL)
    folder(SMOL, "--bits", 8.5)
    prompt = transformers.AutoTokenizer.from_pretrained(OUT)("Paris is the capital of", return_tensors="pt")
    following = loaded(OUT)(**prompt).logits[0, -1].argmax()
    assert transformers.AutoTokenizer.from_pretrained(OUT).decode(following) == " France"
