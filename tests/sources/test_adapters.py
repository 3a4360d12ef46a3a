"""LoRA adapters. peft's own merge is the judge."""

import pickle
import shutil

import families
import numpy as np
import outside
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from tensorroll_cli.sources import open_checkpoint
from tensorroll_cli.sources.tensor import as_matrix, widened

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ATTENTION = ["q_proj", "v_proj"]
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


def assert_merged_alike(checkpoint, model, tolerance=2e-6):
    merged = model.merge_and_unload()
    wanted, ours = merged.state_dict(), dict(checkpoint.tensors)
    if checkpoint.config.get("tie_word_embeddings", True):
        ours["lm_head.weight"] = next(one for name, one in ours.items() if "embed_tokens" in name or "wte" in name)
    assert ours.keys() == wanted.keys()
    for name, tensor in ours.items():
        found, own = values(tensor).reshape(tensor.shape), wanted[name].float().numpy()
        np.testing.assert_allclose(found, own, atol=2e-6, rtol=tolerance, err_msg=name)
    assert checkpoint.config["vocab_size"] == merged.config.vocab_size


@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_that_of_peft(case, tmp_path):
    base = tiny.write_model(tmp_path / "base", **CASES[case][0])
    model = trained(base, tmp_path / "adapter", **CASES[case][1])
    assert_merged_alike(open_checkpoint(base, lora=tmp_path / "adapter"), model)


def test_a_bf16_base_stays_bf16(tmp_path):
    model = trained(base := tiny.write_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "adapter")
    checkpoint = open_checkpoint(base, lora=tmp_path / "adapter")
    assert {one.dtype for one in checkpoint.tensors.values()} == {"BF16"}
    assert_merged_alike(checkpoint, model, 2**-7)


def test_the_text_model_of_a_vision_model(tmp_path):
    model = trained(base := families.write(tmp_path / "base", "gemma3"), tmp_path / "adapter")
    ours = open_checkpoint(base, lora=tmp_path / "adapter").tensors
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for name, wanted in families.source(tmp_path / "merged").items():
        np.testing.assert_allclose(values(ours[name]).reshape(wanted.shape), wanted, atol=2e-6, err_msg=name)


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
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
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
