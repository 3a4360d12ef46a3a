"""LoRA adapters. The model as it was trained is the judge."""

import json
import pickle
import re
import shutil

import families
import mlx.core as mx
import numpy as np
import outside
import peft
import pytest
import tiny
import torch
import transformers
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file

from tensorroll_cli.sources import open_checkpoint
from tensorroll_cli.sources.tensor import as_matrix, widened

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ATTENTION, IDS = ["q_proj", "v_proj"], list(range(5, 21))
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
GPT2, BIASED = {"model_type": "gpt2"}, {"attention_bias": True}
CASES = {
    "plain": ({}, {"target_modules": "all-linear"}),
    "rslora": ({}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {r"layers\.1.*q_proj": 2, "q_proj": 6}, "alpha_pattern": {"v_proj": 3}}),
    "dora": ({}, {"use_dora": True, "target_modules": "all-linear"}),
    "embeddings": (UNTIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embeddings-dora": (UNTIED, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-head-dora": (TIED, {"target_modules": ["lm_head", "q_proj"], "use_dora": True}),
    "head-kept-tied": (TIED, {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
    "dora-kept-tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True}),
    "tied-gpt2": (GPT2, {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "tied-gemma": ({"model_type": "gemma3_text", **families.GEMMA}, {"target_modules": ["embed_tokens"]}),
    "saved-head-kept-tied": (TIED, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "saved-and-adapted": (TIED, {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}),
    "tokens-of-the-head": (TIED, {"trainable_token_indices": {"lm_head": [9, 8]}}),
    "tokens-of-each-end": (TIED, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 8]}}),
    "tokens-of-both-ends": (TIED, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [7]}}),
    "some-layers": ({}, {"layers_to_transform": 1, "exclude_modules": ["v_proj"]}),
    "by-pattern": ({}, {"target_modules": r".*\.0\..*(q|up)_proj"}),
    "weight-as-parameter": ({}, {"target_parameters": ["o_proj.weight"], "alpha_pattern": {"o_proj.weight": 3}}),
    "tied-both": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "kept-tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved": (UNTIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved-kept-tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (TIED, {"trainable_token_indices": [300, 5]}),
    "tokens-by-module": (UNTIED, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 8]}}),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}),
    "conv1d": (GPT2, {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d-dora": (GPT2, {"target_modules": ["c_proj"], "use_dora": True}),
}


def trained(base, folder, grown=0, **settings):
    model = families.load(base)
    if grown:
        model.resize_token_embeddings(tiny.VOCABULARY + grown, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 10, "target_modules": ATTENTION} | settings)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder, **{"save_embedding_layers": True} if grown else {})
    return model


def values(tensor, rows=None):
    return widened(tensor.read(rows or range(as_matrix(tensor.shape)[0])))


def merged_logits(checkpoint, folder):
    """Of its tensors and its config, as transformers loads them."""
    folder.mkdir()
    tensors = {name: torch.tensor(values(one).reshape(one.shape)) for name, one in checkpoint.tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes(checkpoint.small_files()["config.json"])
    return families.logits(folder, IDS)


def live_logits(model):
    with torch.no_grad():
        return model.float().eval()(input_ids=torch.tensor([IDS])).logits[0]


def assert_runs_as_trained(base, wanted, tmp_path, tolerance=2e-4):
    checkpoint = open_checkpoint(base, lora=tmp_path / "adapter")
    np.testing.assert_allclose(merged_logits(checkpoint, tmp_path / "merged"), wanted, atol=tolerance)
    return checkpoint


@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_the_model_that_was_trained(case, tmp_path):
    base = tiny.write_model(tmp_path / "base", **CASES[case][0])
    model = trained(base, tmp_path / "adapter", **CASES[case][1])
    checkpoint = assert_runs_as_trained(base, live_logits(model), tmp_path)
    if case in ("kept-tied", "head-kept-tied", "saved-kept-tied", "tokens"):
        assert checkpoint.config["tie_word_embeddings"] and "lm_head.weight" not in checkpoint.tensors


@pytest.mark.parametrize("stored", ["both", "head alone", "another head"])
def test_however_a_tied_base_was_saved(stored, tmp_path):
    def add_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding.flip(0) if stored == "another head" else embedding.clone()
        if stored == "head alone":
            del tensors["model.embed_tokens.weight"]

    tiny.edit_weights(base := tiny.write_model(tmp_path / "base", **TIED), add_head)
    model = trained(base, tmp_path / "adapter", target_modules=["lm_head"])
    assert_runs_as_trained(base, live_logits(model), tmp_path)


def test_every_target_has_the_head_that_was_trained(cli, tmp_path, out):
    base, adapter = tiny.write_model(tmp_path / "base", **TIED), tmp_path / "adapter"
    model, text = trained(base, adapter, target_modules=["lm_head"]), "the lazy fox"
    ids = tiny.token_ids(base, text)
    wanted = model(torch.tensor([ids])).logits[0, -1].detach()
    cli("quantize", adapter, "--type", "F32", "-o", out)
    np.testing.assert_allclose(outside.llama_logits(out, text), wanted, atol=2e-3)
    for target in "compressed-tensors", "mlx":
        cli("quantize", adapter, "--type", "F32", "--target", target, "-o", target)
    np.testing.assert_allclose(load_model(tmp_path / "mlx")[0](mx.array([ids]))[0, -1], wanted, atol=1e-4)
    cli("quantize", adapter, "--type", "F32", "-o", "roll.safetensors")
    cli("restore", "roll.safetensors", "-o", "back/")
    for folder in "compressed-tensors", "back":
        np.testing.assert_allclose(families.logits(tmp_path / folder, ids)[-1], wanted, atol=1e-4)
    scored = ("--text", families.write_text(tmp_path))
    kls = [cli.json("eval", out, "--against", source, *scored)["artifacts"][0]["kl"] for source in (adapter, base)]
    assert kls[0] < 1e-6 < 0.01 < kls[1]


def test_a_bf16_base_stays_bf16(tmp_path):
    model = trained(base := tiny.write_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "adapter")
    tensors, wanted = open_checkpoint(base, lora=tmp_path / "adapter").tensors, model.merge_and_unload().state_dict()
    for name, tensor in tensors.items():
        assert tensor.dtype == "BF16"
        np.testing.assert_allclose(values(tensor).reshape(tensor.shape), wanted[name].float(), atol=2e-6, rtol=2**-7)


def test_a_vision_model_with_the_names_that_it_has_on_the_hub(tmp_path):
    def as_on_the_hub(tensors):
        for name in [name for name in tensors if name.startswith("vision_tower.") and "vision_model" not in name]:
            tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)

    tiny.edit_weights(base := families.write(tmp_path / "base", "gemma3"), as_on_the_hub)
    model = trained(base, tmp_path / "adapter", target_modules=[*ATTENTION, "lm_head"])
    assert_runs_as_trained(base, live_logits(model), tmp_path)
    ours, wanted = (one.model.vision_tower for one in (families.load(tmp_path / "merged"), model.merge_and_unload()))
    torch.testing.assert_close(ours.state_dict(), wanted.state_dict())


STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("qwen3_moe-stacked", {}, {"target_parameters": ["gate_up_proj"], "target_modules": []}),
        ("mixtral", {}, {"target_parameters": [*STACKS["target_parameters"], "mlp.gate.weight"]}),
        ("granitemoe", {}, STACKS | {"rank_pattern": {"experts.down_proj": 2}}),
        ("gpt_oss", {"intermediate_size": 64}, STACKS),
        ("gpt_oss-mxfp4", {"intermediate_size": 64}, {"target_parameters": ["1.mlp.experts.down_proj"]}),
        ("gemma4", GEMMA_EXPERTS, STACKS | {"target_modules": r".*language_model.*[qk]_proj"}),
        ("glm4_moe-drafting", {}, STACKS),
    ],
)
def test_stacks_of_experts(tmp_path, kind, sizes, settings):
    model = trained(base := families.write(tmp_path / "base", kind, **sizes), tmp_path / "adapter", **settings)
    assert_runs_as_trained(base, live_logits(model), tmp_path, 2e-3)


@pytest.mark.parametrize(
    ("kind", "sizes", "method", "keys"),
    [
        ("gpt2", {}, "dora", None),
        ("qwen3", TIED, "dora", ["model.embed_tokens", "self_attn.q_proj"]),
        ("mixtral", {}, "lora", None),
        ("granitemoehybrid", {}, "lora", None),
        ("granitemoehybrid", {"num_local_experts": 0}, "lora", None),
        ("gpt_oss", {}, "lora", None),
        ("gemma4_text", GEMMA_EXPERTS, "lora", None),
        ("qwen3_5_moe", {}, "lora", None),
    ],
)
def test_what_mlx_lm_trains(cli, refused, tmp_path, kind, sizes, method, keys):
    base = (tiny.write_model if kind == "gpt2" else families.write)(tmp_path / "base", kind, **sizes)
    cli("quantize", base, "--target", "mlx", "--type", "F32", "-o", "mlx")
    model, lora = load_model(tmp_path / "mlx")[0], {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    model.freeze()
    linear_to_lora_layers(model, 2, lora, use_dora=method == "dora")
    mx.random.seed(0)
    model.update(tree_map(lambda weight: weight + 0.05 * mx.random.normal(weight.shape), model.trainable_parameters()))
    (adapter := tmp_path / "adapter").mkdir()
    weights, path = dict(tree_flatten(model.trainable_parameters())), str(adapter / "adapters.safetensors")
    mx.save_safetensors(path, weights)
    settings = {"model": str(base), "fine_tune_type": method, "num_layers": 2, "lora_parameters": lora}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    assert_runs_as_trained(base, np.array(model(mx.array([IDS]))[0]), tmp_path, 2e-3)
    mx.save_safetensors(
        path, {name: weight for name, weight in weights.items() if f".{len(model.layers) - 1}." not in name}
    )
    assert "trained weights are missing" in refused(adapter)


@pytest.mark.parametrize("lost", ["", r"layers\.1", "v_proj", r"1\.self_attn\.q_proj\.lora_B", "lm_head", "experts"])
@pytest.mark.parametrize("emptied", [False, True])
def test_an_adapter_that_lacks_what_it_trained(refused, complete, tmp_path, lost, emptied):
    weights = shutil.copytree(complete, tmp_path / "adapter") / "adapter_model.safetensors"
    tensors = load_file(weights)
    gone = [name for name in tensors if re.search(lost, name)]
    left = {name: tensor for name, tensor in tensors.items() if name not in gone}
    save_file(left | {name: torch.empty(0) for name in gone if emptied}, weights)
    assert "ZeRO-3" in refused(weights.parent)


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    root = tmp_path_factory.mktemp("complete")
    trained(families.write(root / "base", "qwen3_moe"), root / "adapter", modules_to_save=["lm_head"], **STACKS)
    return root / "adapter"


@pytest.fixture
def adapter(model, tmp_path):
    trained(model, tmp_path / "adapter", use_dora=True, target_modules=[*ATTENTION, "embed_tokens"])
    return tmp_path / "adapter"


def test_no_value_depends_on_its_window_or_on_a_worker(adapter):
    checkpoint = open_checkpoint(adapter)
    for name, tensor in pickle.loads(pickle.dumps(checkpoint)).tensors.items():
        rows = [values(tensor, range(row, row + 1)) for row in range(min(as_matrix(tensor.shape)[0], 20))]
        assert np.concatenate(rows).tobytes() == values(checkpoint.tensors[name])[:20].tobytes()


@pytest.mark.parametrize("tied", [TIED, UNTIED])
def test_added_tokens_reach_llama_cpp(cli, tmp_path, out, tied):
    base, adapter = tiny.write_model(tmp_path / "base", **tied), tmp_path / "adapter"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens([f"<extra{number}>" for number in range(tiny.VOCABULARY + 2 - len(tokenizer))])
    tokenizer.chat_template = "{{ messages[0].content }}<extra0>"
    model = trained(base, adapter, grown=2, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(adapter)
    cli("quantize", adapter, "--type", "F32", "-o", out)
    text = f"the {tokenizer.decode([tiny.VOCABULARY + 1])} fox"
    ids = outside.llama_ids(out, text)
    assert tiny.VOCABULARY + 1 in ids
    wanted = model.merge_and_unload()(torch.tensor([ids])).logits[0, -1].detach()
    np.testing.assert_allclose(outside.llama_logits(out, text), wanted, atol=2e-3)
    assert outside.metadata(out)["tokenizer.chat_template"] == tokenizer.chat_template
    cli("quantize", adapter, "--type", "F32", "--target", "compressed-tensors", "-o", "folder")
    np.testing.assert_allclose(families.logits(tmp_path / "folder", ids)[-1], wanted, atol=1e-4)
    assert (tmp_path / "folder/tokenizer.json").read_bytes() == (adapter / "tokenizer.json").read_bytes()


def test_every_road_gives_one_file(cli, built, model, adapter, tmp_path, out):
    wanted = built(model, "--lora", adapter, "--bits", 6)
    assert outside.metadata(out)["general.name"] == "model-adapter"
    assert built(adapter, "--bits", 6) == wanted != built(model, "--bits", 6)
    cli("plan", model, "--lora", adapter, "--bits", 6, "-o", "plan.json")
    cli("run", "plan.json", "-o", out)
    assert out.read_bytes() == wanted
    cli("run", "plan.json", "--model", shutil.move(model, tmp_path / "moved"), "-o", out)
    assert out.read_bytes() == wanted


def test_both_licences_hold(cli, built, model, adapter, out, tmp_path):
    for folder, license in ((model, "mit"), (adapter, "cc-by-nc-4.0")):
        (folder / "README.md").write_text(f"---\nlicense: {license}\n---\n")
        (folder / "LICENSE").write_text(license)
    built(adapter)
    assert outside.metadata(out)["general.license"] == "mit AND cc-by-nc-4.0"
    cli("quantize", adapter, "--type", "INT8", "--target", "compressed-tensors", "-o", "folder")
    assert [path.read_text() for path in sorted(tmp_path.glob("folder/LICENSE*"))] == ["mit", "cc-by-nc-4.0"]


def test_calibration_and_eval_see_the_adapter(cli, model, adapter, tmp_path, out):
    text = ("--text", families.write_text(tmp_path))
    cli("calibrate", model, "--lora", adapter, *text, "-o", "m.stats")
    cli("quantize", adapter, "--stats", "m.stats", "--type", "Q8_0", "-o", out)
    with_it, without = (
        cli.json("eval", out, "--against", model, *text, *lora)["artifacts"][0]["kl"]
        for lora in (("--lora", adapter), ())
    )
    assert with_it < 0.01 < 0.1 < without


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "kind IA3"),
        ({"peft_type": "ADALORA"}, "kind ADALORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"r": 8}, "the rank 8"),
        ({"use_dora": False}, "no part of a plain LoRA"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"base_model_name_or_path": "/gone/base"}, "give the base as MODEL, with --lora"),
    ],
)
def test_what_is_refused(refused, adapter, change, message):
    tiny.edit_json(adapter / "adapter_config.json", **change)
    assert message in refused(adapter)


def test_other_bases_pickles_and_diverged_weights(cli, refused, model, adapter, tmp_path):
    assert "does not fit" in refused(tiny.write_model(tmp_path / "other"), "--lora", adapter, "--bits", 6)
    assert "more than once" in refused(model, "--lora", adapter, "--lora", adapter, "--bits", 6)
    assert "no adapter_config.json" in refused(model, "--lora", model, "--bits", 6)
    cli("quantize", model, "--type", "F16", "-o", "base.gguf")
    assert "not merged into a GGUF" in refused("base.gguf", "--lora", adapter, "--bits", 6)
    weights = adapter / "adapter_model.safetensors"
    assert "is the input" in cli("quantize", adapter, "--bits", 6, "-o", weights, status=2).stderr
    save_file({name: one * (torch.nan if "lora_B" in name else 1) for name, one in load_file(weights).items()}, weights)
    assert "diverged" in refused(adapter)
    weights.rename(adapter / "adapter_model.bin")
    assert "pickle" in refused(adapter)
