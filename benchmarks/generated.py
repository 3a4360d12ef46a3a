"""Big checkpoints, written a window at a time."""

import json
import math
import shutil
import sys
from pathlib import Path

import sample

from tensorroll_cli.targets.safetensors_header import Entry, lay_out

Shapes = dict[str, tuple[int, ...]]


def write_weights(path: Path, shapes: Shapes, holes: bool = False) -> None:
    """F16 values tiled from a real matrix, each tensor from another start; or `holes`, which take no disk."""
    layout = lay_out({}, [Entry(name, "F16", shape, 2 * math.prod(shape)) for name, shape in shapes.items()])
    if not holes and (free := shutil.disk_usage(path.parent).free) < 2 * layout.bytes:
        sys.exit(f"{path.parent} has {free:,} bytes free, and this needs {2 * layout.bytes:,}; set TMPDIR")
    values = sample.weights(1 << 22)
    with path.open("wb") as file:
        file.write(layout.header)
        for start, shape in enumerate([] if holes else shapes.values()):
            for done in range(0, count := math.prod(shape), 1 << 21):
                file.write(values[start + done % 9973 :][: min(1 << 21, count - done)])
        file.truncate(layout.bytes)


def write_llama(folder: Path, width: int, layers: int, vocabulary: int = 49152) -> Path:
    config = json.loads((sample.fetched() / "config.json").read_text()) | {
        "vocab_size": vocabulary,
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
    shapes |= {"embed_tokens": (vocabulary, width), "norm": (width,)}

    shutil.copytree(sample.FOLDER, folder, ignore=shutil.ignore_patterns("*.npy"))
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder / "model.safetensors", {f"model.{name}.weight": shape for name, shape in shapes.items()})
    return folder
