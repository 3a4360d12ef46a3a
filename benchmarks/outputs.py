"""Runs a model with given weights on fixed inputs, and gives its logits, less each one's mean."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib import cbook, image
from torch.nn import functional

from tensorroll_cli.calibration.scores import default_text


def resnet(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """One of basic blocks, as timm names its tensors."""

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        down = f"{block}.downsample.0.weight" in weights
        inner = layer(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + down).relu(), f"{block}.conv2", f"{block}.bn2", 1)
        x = (inner + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if down else x)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def photographs() -> torch.Tensor:
    """Crops of the portrait that comes with matplotlib."""
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1) / 255
    return (pixels.unfold(1, 224, 120).unfold(2, 224, 96).flatten(1, 2).transpose(0, 1) - 0.45) / 0.225


@torch.no_grad()
def model_outputs(folder: Path, arrays: dict[str, np.ndarray]) -> np.ndarray:
    weights = {name: torch.tensor(values) for name, values in arrays.items()}
    if "architectures" not in (config := json.loads((folder / "config.json").read_text())):
        logits = resnet(weights, photographs())
    else:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind, settings = (
            getattr(transformers, config["architectures"][0]),
            transformers.AutoConfig.from_pretrained(folder),
        )
        model = kind.from_pretrained(None, config=settings, state_dict=weights).eval()
        tokens = torch.tensor(
            transformers.AutoTokenizer.from_pretrained(folder)(default_text(8000)).input_ids[:512]
        ).view(4, -1)
        if config["model_type"] == "whisper":  # No recording is at hand, so it hears a tone that rises and falls.
            seconds = np.arange(30 * 16000) / 16000
            sound = np.sign(np.sin(900 * seconds + 200 * np.sin(3 * seconds))) * np.sin(7 * seconds) ** 2
            heard = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="pt")
            logits = model(heard.input_features.expand(4, -1, -1), decoder_input_ids=tokens).logits
        else:
            logits = model(tokens).logits
    return (logits - logits.mean(-1, keepdim=True)).double().numpy()
