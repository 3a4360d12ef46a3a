"""A few megabytes of a real model, small enough to carry to a host with no network, and big models tiled from it."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from peer import local_folder
from safetensors.numpy import save_file

from tensorroll_cli.checkpoint import Checkpoint
from tensorroll_cli.checkpoint.safetensors_file import widened

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.15.mlp.down_proj.weight"
FOLDER = Path(__file__).parents[1] / ".tools" / "sample"
SIDE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def fetched() -> Path:
    if not (FOLDER / "weights.npy").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        for name in SIDE_FILES:
            shutil.copyfile(local_folder(MODEL) / name, FOLDER / name)
        tensor = Checkpoint(MODEL).tensor(TENSOR)
        np.save(FOLDER / "weights.npy", widened(tensor.read(range(tensor.shape[0]))).astype(np.float16))
    return FOLDER


def weights(*shape: int) -> NDArray[np.float16]:
    return np.resize(np.load(fetched() / "weights.npy"), shape)


def write_llama(folder: Path, width: int, layers: int) -> Path:
    config = json.loads((fetched() / "config.json").read_text()) | {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 64,
        "head_dim": 64,
    }
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (4 * width, width), "mlp.up_proj": (4 * width, width)}
    block |= {"mlp.down_proj": (width, 4 * width), "input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}

    shutil.copytree(FOLDER, folder, ignore=shutil.ignore_patterns("*.npy"))
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"model.{name}.weight": weights(*shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(fetched())
