"""Checkpoints as people really bring them."""

import shutil

import numpy as np
import pytest
import tiny
import torch
from outside import formats, metadata, weights

DOWN, EMBEDDING, HEAD = "model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
SECOND, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"PK\x03\x04" + data, "pickle"),
        (lambda data: b"GGUF" + data, "a GGUF file under another name"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (lambda data: data.replace(b'"shape":[256]', b'"shape":[257]', 1), "not its shape's size"),
        (lambda data: data.replace(b'"dtype"', b"'dtype'", 1), "header is damaged"),
    ],
)
def test_not_the_file_it_claims_to_be(model, refused, damage, message):
    path = model / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    error = refused(model)
    assert str(path) in error and message in error


def test_only_a_pickle(model, refused):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "pytorch_model.bin, but pickles are never loaded" in refused(model)


def test_a_missing_path(tmp_path, refused):
    assert "no such file" in refused(tmp_path / "nothing")


def test_shards_give_the_bytes_of_one_file(cli, model, original, built, refused, out):
    expected = built(model)
    tiny.split_into_shards(model)
    assert built(model) == built(model / SECOND) == built(model / INDEX) == expected

    shutil.copy(original / "model.safetensors", model / "consolidated.safetensors")
    assert "consolidated.safetensors" in cli("quantize", model, "--type", "Q8_0", "-o", out).stderr
    assert out.read_bytes() == expected

    (model / INDEX).unlink()
    assert "is in both" in cli("quantize", model, "--type", "Q8_0", "-o", out, status=2).stderr
    (model / "consolidated.safetensors").unlink()
    assert built(model) == expected


def test_an_index_that_names_a_missing_shard(model, original, refused, built):
    tiny.split_into_shards(model)
    (model / SECOND).unlink()
    assert SECOND in refused(model)
    next(model.glob("*.safetensors")).unlink()
    shutil.copy(original / "model.safetensors", model)
    assert built(model) == built(original)


def test_the_hub_cache_layout(model, tmp_path, built, out):
    snapshot = tmp_path / "models--some--tiny" / "snapshots" / ("ab" * 20)
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(model.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert built(snapshot) == built(snapshot / "model.safetensors")
    assert (metadata(out)["general.name"], metadata(out)["tensorroll.source_revision"]) == ("some/tiny", "ab" * 20)


def test_not_a_full_model(model, refused):
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "awq"})
    tiny.edit_weights(model, lambda tensors: tensors.update({"lm_head.qweight": tensors.pop(HEAD).int()}))
    assert "already quantized (awq)" in refused(model)
    (model / "config.json").unlink()
    assert "no config.json" in refused(model)
    tiny.edit_json(model / "adapter_config.json", base_model_name_or_path="/gone/base")
    assert "LoRA adapter for /gone/base" in refused(model)


@pytest.mark.parametrize("tie", [True, False, None])
@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_heads(cli, model, out, refused, tie, head):
    tiny.edit_json(model / "config.json", remove=["tie_word_embeddings"] * (tie is None), tie_word_embeddings=tie)
    if head == "absent":
        tiny.edit_weights(model, lambda tensors: tensors.pop(HEAD))
    if head == "equal":
        tiny.edit_weights(model, lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]))
    if head == "absent" and not tie:
        assert f"{HEAD} is missing" in refused(model)
        return
    (artifact,) = cli.json("quantize", model, "--bits", 5, "-o", out)["artifacts"]
    assert ("output.weight" in formats(out)) == (head == "different")
    assert artifact["weights"] == 1_180_928 + 416 * 256 * (1 + (head == "different"))
    assert 4.95 < artifact["bits_per_weight"] <= 5


def but_for_source_names(data):
    """Those are kept for `restore`, and the header's checksum covers them."""
    at = data.index(b"tensorroll.origins") + len("tensorroll.origins") + 4
    end, start = at + 8 + int.from_bytes(data[at : at + 8], "little"), data.index(b"general.file_type")
    return data[104:at], data[end:start], data[start:].replace(b"\0", b"")


def test_a_tied_model_saved_with_only_its_head(model, built):
    tiny.edit_json(model / "config.json", tie_word_embeddings=True)
    tiny.edit_weights(model, lambda tensors: tensors.pop(HEAD))
    expected = built(model)
    tiny.edit_weights(model, lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))
    assert but_for_source_names(built(model)) == but_for_source_names(expected)


def test_every_odd_tensor_is_accounted_for(cli, model, built):
    expected = built(model)
    odd = {
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 256),
        "experts": torch.ones(2, 3, 32),
        "[bold]../<script>\x1b[31m": torch.ones(2, 1, 3, 3, 3, dtype=torch.bool),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    tiny.edit_weights(model, lambda tensors: tensors.update(odd))
    assert built(model) == expected
    listed = {tensor["name"]: tensor["shape"] for tensor in cli.json("inspect", model)["tensors"]}
    assert all(listed[name] == list(tensor.shape) for name, tensor in odd.items())
    warning = cli("plan", model, "--bits", 5, "-o", "plan.json").stderr
    plan = cli.json("inspect", "plan.json")
    assert plan["dropped"].keys() == odd.keys() and plan["tensors"].keys() == listed.keys() - odd.keys()
    for text in (warning, cli("inspect", "plan.json").stdout, cli("inspect", model).stdout):
        assert r"[bold]../<script>\x1b[31m" in text


def test_weights_that_do_not_suit_the_config(model, refused):
    tiny.edit_json(model / "config.json", intermediate_size=384)
    assert "config.json implies [384, 256]" in refused(model)
    tiny.edit_weights(model, lambda tensors: tensors.pop(DOWN))
    assert "layers.0.mlp.down_proj.weight, which it lacks" in refused(model)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_non_finite_weight(model, refused, value):
    tiny.edit_weights(model, lambda tensors: tensors[DOWN][200, 3].fill_(value))
    assert f"{DOWN}: 1 of its values" in refused(model)


@pytest.mark.parametrize("budget", [("--type", "Q4_0"), ("--type", "F16"), ("--bits", 7)])
def test_a_large_bf16_value_gets_a_wider_format(tmp_path, built, out, budget):
    folder = tiny.write_model(tmp_path / "model", dtype=torch.bfloat16)
    tiny.edit_weights(folder, lambda tensors: tensors[DOWN][5, 5].fill_(2.0**100))
    built(folder, *budget)
    assert formats(out)["blk.0.ffn_down.weight"] == "BF16" and weights(out)["blk.0.ffn_down.weight"][5, 5] == 2.0**100


def test_a_tensor_of_zeros(model, built, out):
    tiny.edit_weights(model, lambda tensors: tensors[DOWN].zero_())
    built(model, "--bits", 6)
    assert formats(out)["blk.0.ffn_down.weight"] == "Q2_K"
    assert np.count_nonzero(weights(out)["blk.0.ffn_down.weight"]) == 0


def test_config_spellings(model, built, refused):
    config = model / "config.json"
    tiny.edit_json(config, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    expected = built(model)
    tiny.edit_json(config, remove=["rope_parameters"], rope_scaling={"type": "linear", "factor": 2}, rope_theta=500000)
    assert built(model) == expected
    config.write_text(f'{{"model_type": "llava",\n"text_config": {config.read_text()}}}', "utf-8-sig", newline="\r\n")
    tiny.edit_weights(model, lambda t: [t.update({f"language_model.{name}": t.pop(name)}) for name in list(t)])
    assert but_for_source_names(built(model)) == but_for_source_names(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_configs_that_llama_cpp_would_misread(model, refused, change, message):
    tiny.edit_json(model / "config.json", **change)
    assert message in refused(model)


def test_weights_that_the_config_would_leave_out(model, refused):
    tiny.edit_weights(model, lambda tensors: tensors.update({DOWN.replace("weight", "bias"): torch.ones(256)}))
    assert "mlp_bias" in refused(model)
    tiny.edit_json(model / "config.json", num_hidden_layers=1)
    assert "more layers than the 1" in refused(model)
