"""Small checkpoints for the roll container, each tensor made for one decision."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def structured():
    low_rank = normal(192, 3, seed=1) @ normal(3, 256, seed=2)
    spiky = normal(192, 256, seed=3)
    spiky.flat[::997] *= 300
    return {
        "plain": normal(192, 256, seed=4),
        "twin": normal(192, 256, seed=4),
        "low_rank": low_rank,
        "nearly_low_rank": low_rank + 0.3 * normal(192, 256, seed=5),
        "spiky": spiky,
        "sparse": normal(192, 256, seed=6) * (normal(192, 256, seed=7) > 1),
        "zeros": np.zeros((64, 64), np.float32),
        "uneven": normal(256, 256, seed=8) * np.tile(np.float32([[1], [0.05]]), (128, 1)),
        "doubled": np.tile(normal(96, 256, seed=9), (2, 1)),
        "half_empty": np.concatenate([normal(96, 256, seed=10), np.zeros((96, 256), np.float32)]),
        "bias": normal(256, seed=11),
    }


def oddities():
    floats = {
        "kernel": (24, 16, 3, 3),
        "video": (8, 6, 3, 5, 5),
        "experts": (3, 40, 172),
        "[b]/../'<script>": (33, 577),
    }
    return {name: torch.from_numpy(normal(*shape)) for name, shape in floats.items()} | {
        "half": torch.from_numpy(normal(65, 70)).half(),
        "brain": torch.from_numpy(normal(64, 96)).bfloat16(),
        "kernel#0": torch.arange(5, dtype=torch.uint8),
        "h.0.attn.bias": torch.ones(1, 1, 300, 300).tril(),
        "mask": torch.full((40, 40), -torch.inf).triu(1),
        "ids": torch.arange(300)[None],
        "same_ids": torch.arange(300)[None].clone(),
        "flags": torch.tensor([True, False, True]),
        "double": torch.rand(7, 9, dtype=torch.float64),
        "scalar": torch.tensor(2.5).half(),
        "empty": torch.empty(0, 256),
    }


def save(path, tensors, metadata=None):
    save_file({name: torch.as_tensor(values).contiguous() for name, values in tensors.items()}, path, metadata)
    return path


def restored(cli, path):
    cli("restore", path, "-o", out := path.with_name("restored.safetensors"))
    return load_file(out)


def relative_error(found, source):
    found, source = (torch.as_tensor(values).double() for values in (found, source))
    return float((found - source).square().sum() / source.square().sum().clamp(min=1e-300))
