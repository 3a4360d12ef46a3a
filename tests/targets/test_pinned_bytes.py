"""Plain encodings are the same bytes in every release. A digest here changes only with a reason in its commit."""

import hashlib
import shutil

import numpy as np
import pytest
from outside import ROOT
from safetensors.numpy import save_file
from tiny import edit_json

FIRST_FORMATS = "Q2_K,Q3_K,IQ4_XS,Q4_K,IQ4_NL,Q4_0,Q4_1,Q5_K,Q5_0,Q5_1,Q6_K,Q8_0,F16"
PINNED = {
    "--bits 4 -o m.gguf": "dcb519403a0a773a662fd5f2b44e88b3",
    f"--bits 4 --formats {FIRST_FORMATS} --pad off -o m.gguf": "9f57ffea5fb1d669b37b05c00109b452",
    "--bits 6 --split-size 200kB -o m.gguf": "e5b3dcfd613d60b89ef6d5d9f54d548b",
    "--type Q4_K -o m.gguf": "d9c2edd1237470128ec23062b850a8d6",
    "--bits 5 --formats INT*,FP8 --target compressed-tensors -o m": "2af5b3bfa25f9dd78f961a323c11b4f0",
    "--bits 4 --target mlx -o m": "54af7cf98988d4a984cf0f43176eae74",
    "--bits 7 --formats INT4*,INT8*,FP8 --target compressed-tensors -o m": "99463b9c9e43c38e7a85ec90a92285cc",
    "--type FP8 --target compressed-tensors -o m": "4b465f8dabba2108624c74e6594fffcc",
    "--bits 5 --formats INT4,CB5,Q6_K --carry off -o m.safetensors": "8129dda65ac7b5056cb2ae4317931939",
    "--type TCQ4 --quantum-policy force -o m.safetensors": "6157471798e5a67ac5529ce1306b77f5",
}


@pytest.fixture
def pinned_model(tmp_path):
    """Its values are ratios of integers, so that no library's random numbers or sines decide the bytes."""
    folder = shutil.copytree(ROOT / "tests/fixtures/0.1/model", tmp_path / "pinned")
    edit_json(folder / "config.json", hidden_size=256, intermediate_size=288, head_dim=64, dtype="float16")
    shapes = {"embed_tokens": (416, 256), "norm": (256,)}
    shapes |= {f"layers.0.{name}_layernorm": (256,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (256 if name in "qo" else 128, 256) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (288, 256) for name in ("gate", "up")}
    shapes |= {"layers.0.mlp.down_proj": (256, 288)}

    def values(name, shape):
        draws = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * int(np.prod(shape))), np.int8)
        return (draws.reshape(*shape, 4).sum(-1) / 2048 + (len(shape) == 1)).astype(np.float16)

    save_file(
        {f"model.{name}.weight": values(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("arguments", PINNED)
def test_the_bytes_are_those_of_the_release(cli, pinned_model, arguments):
    (made,) = cli.json("quantize", pinned_model, *arguments.split())["artifacts"]
    digests = "".join(file["sha256"] for file in made.get("files", [made]))
    assert hashlib.sha256(digests.encode()).hexdigest()[:32] == PINNED[arguments]
