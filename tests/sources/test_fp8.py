"""FP8 checkpoints are read as their weights times their scales."""

import json
import shutil

import families
import numpy as np
import pytest
import tiny
import torch
import transformers
from outside import weights
from safetensors.torch import save_file

from tensorroll_cli.sources import open_checkpoint
from tensorroll_cli.sources.scan import read_columns, read_run

UP = "model.layers.0.mlp.up_proj.weight"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 40]}
BY_ROWS = {"quant_method": "compressed-tensors", "format": "float-quantized"}
BY_ROWS |= {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}}


def to_fp8(folder, plain, config, block):
    """Edits `folder`, and writes to `plain` what torch makes of it. A block of None is the whole tensor."""
    products, suffix = {}, "_scale_inv" if "weight_block_size" in config else "_scale"

    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name and tensors[name].dim() > 1]:
            *stack, rows, columns = (weight := tensors[name]).shape
            high, wide = block or (rows, columns)
            scales = (1 + 3 * torch.rand(*stack, -(-rows // high), -(-columns // wide))) / 400
            spread = scales.repeat_interleave(high, -2).repeat_interleave(wide, -1)[..., :rows, :columns]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[name + suffix], products[name] = scales if block else scales[0, 0], tensors[name].float() * spread
        tensors["model.layers.0.self_attn.q_proj.input_scale"] = torch.ones(1)

    shutil.copytree(folder, plain)
    tiny.edit_weights(folder, quantize)
    tiny.edit_weights(plain, lambda tensors: tensors.update(products))
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return folder, plain


@pytest.fixture
def llama(tmp_path):
    return tiny.write_model(tmp_path / "fp8/model", num_hidden_layers=1, max_position_embeddings=32)


@pytest.fixture
def pair(llama, tmp_path):
    return to_fp8(llama, tmp_path / "plain/model", BLOCKS, (48, 40))


def test_values_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorroll_cli.sources.tensor._STEP_BYTES", 1000)
    codes = torch.full((130, 129), 0x38, dtype=torch.uint8)
    codes[0, :4] = torch.tensor([0x01, 0x7E, 0xC4, 0x80])
    scales = torch.tensor([[2, 3], [5, 0.25]], dtype=torch.bfloat16)
    save_file({"w.weight": codes.view(torch.float8_e4m3fn), "w.weight_scale_inv": scales}, tmp_path / "m.safetensors")
    (tensor,) = open_checkpoint(tmp_path / "m.safetensors").tensors.values()
    assert tensor.read(range(1))[0, :5].tolist() == [2**-8, 896, -6, 0, 2]
    assert tensor.read(range(127, 129), range(129, 130))[:, 127:].tolist() == [[2, 3], [5, 0.25], [5, 0.25]]
    assert read_run(tensor, range(128 * 129 - 2, 128 * 129 + 1), None).ravel().tolist() == [2, 3, 5]
    assert read_columns(tensor, range(128, 129), None).ravel().tolist() == [3] * 128 + [0.25] * 2


@pytest.mark.parametrize(
    ("config", "block"),
    [(BLOCKS, (48, 40)), (BY_ROWS, (1, 256)), ({"quant_method": "fp8"}, None)],
    ids=["blocks", "rows", "tensor"],
)
def test_it_gives_the_file_of_its_products(llama, config, block, tmp_path, built):
    folder, plain = to_fp8(llama, tmp_path / "plain/model", config, block)
    tiny.split_into_shards(folder)
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert homes[UP] != homes.get(f"{UP}_scale", homes.get(f"{UP}_scale_inv"))
    assert built(folder, "--bits", 8) == built(plain, "--bits", 8)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_moe-stacked"])
def test_experts(kind, tmp_path, built):
    folder, plain = to_fp8(families.write(tmp_path / "fp8/model", kind), tmp_path / "plain/model", BLOCKS, (48, 40))
    assert built(folder) == built(plain)


def test_every_command_and_target_sees_the_products(pair, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorroll_cli.calibration.network.has_bf16", lambda device: False)  # Its twin is in F32.
    text, found = ("--text", families.write_text(tmp_path), "--threads", 1), []
    for number, folder in enumerate(pair):
        cli("calibrate", folder, *text, "-o", stats := tmp_path / f"{number}.stats")
        outputs = {"roll": tmp_path / f"r{number}.safetensors", "compressed-tensors": tmp_path / f"c{number}"}
        for target, path in outputs.items():
            cli("quantize", folder, "--stats", stats, "--target", target, "--type", "INT4", "-o", path)
        scores = cli.json("eval", *outputs.values(), "--against", folder, *text)["artifacts"]
        found.append([[families.restored(cli, path) for path in outputs.values()], [one["kl"] for one in scores]])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert (tmp_path / "c0/config.json").read_bytes() == (tmp_path / "c1/config.json").read_bytes()
    assert not any(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "c0", output_loading_info=True)[1].values()
    )


def test_scales_are_reported_and_a_changed_one_is_noticed(pair, cli, tmp_path, out):
    cli("plan", pair[0], "--type", "F32", "-o", "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert {*plan["tensors"], *plan["dropped"]} == families.source(pair[0]).keys()
    assert plan["dropped"][f"{UP}_scale_inv"] == f"multiplied into {UP}"
    cli("run", "plan.json", "-o", out)
    assert np.array_equal(weights(out)["blk.0.ffn_up.weight"], families.source(pair[1])[UP])
    tiny.edit_weights(pair[0], lambda tensors: tensors[f"{UP}_scale_inv"][-1, -1].mul_(1.01))
    assert f"{UP} in" in cli("run", "plan.json", "-o", "again.gguf", status=2).stderr


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.pop(f"{UP}_scale_inv"), f"has no {UP}_scale_inv"),
        (lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(2, 6)}), "[6, 2] for blocks of 48x40"),
        (lambda tensors: tensors.update({name: one.float() for name, one in tensors.items()}), "scales no FP8 weight"),
        (lambda tensors: tensors.update({UP: tensors[UP].view(torch.float8_e5m2)}), "only F8_E4M3"),
        (lambda tensors: tensors[UP].view(torch.uint8)[3, 3].fill_(0x7F), "1 of its values are NaN"),
    ],
    ids=["missing", "misshapen", "stray", "e5m2", "nan"],
)
def test_faults_are_named(pair, change, said, refused):
    tiny.edit_weights(pair[0], change)
    assert said in refused(pair[0], "--type", "Q8_0")


def test_our_own_fp8_folder_is_no_source(llama, cli, refused, tmp_path):
    cli("quantize", llama, "--target", "compressed-tensors", "--type", "FP8", "-o", "ours")
    assert "already quantized (compressed-tensors)" in refused(tmp_path / "ours")
