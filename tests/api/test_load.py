import json
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from rolls import oddities, restored, save, structured

import tensorroll_cli as tensorroll


def assert_as_restored(cli, path):
    tensors, expected = tensorroll.load(path), restored(cli, path)
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        found = torch.from_numpy(tensors[name])
        assert found.dtype == (torch.float32 if values.dtype == torch.bfloat16 else values.dtype)
        assert torch.equal(found.to(values.dtype), values), name


def test_every_form_and_dtype(cli):
    cli("quantize", save(Path("m.safetensors"), structured() | oddities()), "--bits", 6, "-o", "roll.safetensors")
    assert_as_restored(cli, Path("roll.safetensors"))


@pytest.mark.parametrize(("out", "target"), [("m.gguf", "gguf"), ("folder", "mlx")])
def test_stacks_are_put_together_again(cli, tmp_path, out, target):
    cli("quantize", families.write(tmp_path / "model", "granitemoe"), "--bits", 7, "--target", target, "-o", out)
    assert_as_restored(cli, Path(out))


def test_only_what_is_asked_for_is_read_and_damage_is_named(cli):
    cli("quantize", save(Path("m.safetensors"), structured()), "--type", "INT4", "-o", path := Path("r.safetensors"))
    path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    tensors = tensorroll.load(path)
    assert "zeros" in tensors and "absent" not in tensors and tensors["plain"].shape == (192, 256)
    with pytest.raises(tensorroll.TensorRollError, match="does not match its checksum"):
        dict(tensors)
    with pytest.raises(tensorroll.TensorRollError, match="none of our checksums"):
        tensorroll.load("m.safetensors")


def test_transformers_loads_a_model_from_it(cli, tmp_path):
    cli("quantize", source := tiny.write_model(tmp_path / "model"), "--type", "INT8", "-o", "roll.safetensors")
    tensors = tensorroll.load("roll.safetensors")
    weights = {name: torch.from_numpy(values) for name, values in tensors.items()}
    config = transformers.AutoConfig.for_model(**json.loads(tensors.file("config.json")))
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights)
    found = model(torch.tensor([ids := list(range(5, 25))])).logits[0]
    torch.testing.assert_close(found, families.logits(source, ids), atol=0.15, rtol=0)
