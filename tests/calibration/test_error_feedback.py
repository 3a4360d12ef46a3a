"""Error feedback is what the statistics are for: at one size, it must beat importance alone, and no statistics."""

import doctored
import numpy as np
import pytest
import tiny
import torch

import tensorroll_cli as tensorroll

WIDTH = 256
MARGIN = 1.15
"""Over what is measured. The last bits of the statistics go by the processor, which moves the shares by about 2%."""
SUFFIXES = {"gguf": ".gguf", "compressed-tensors": "", "roll": ".safetensors"}


def correlate(tensors):
    """A random model's activations are nearly white, and leave feedback nothing to do. These fill few directions."""
    random = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=random))[0]
    spectrum = 1 / torch.arange(1.0, WIDTH + 1)
    mixing = basis * (spectrum / spectrum.square().mean().sqrt()) @ basis.T
    for name, weight in tensors.items():
        if "embed" in name:
            tensors[name] = 8 * weight @ mixing
        elif weight.dim() == 2:
            tensors[name] = (mixing @ weight if "o_proj" in name or "down_proj" in name else weight) / 2


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feedback")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "tie_word_embeddings": False}
    tiny.edit_weights(model := tiny.write_model(folder / "model", **sizes), correlate)
    for seed, name in enumerate(("calibration.txt", "held-out.txt")):
        words = np.random.default_rng(seed).choice(" ".join(tiny.CORPUS).split(), 1500)
        (folder / name).write_text(" ".join(words), "utf-8")
    tensorroll.calibrate(model, folder / "whole.stats", folder / "calibration.txt")
    doctored.rewrite(folder / "whole.stats", folder / "diagonal.stats", lambda hessian: np.diag(hessian.diagonal()))
    return folder


@pytest.mark.parametrize(
    ("target", "budget", "share_of_diagonal", "share_of_none"),
    [
        ("gguf", "--type Q4_K", 0.222, 0.201),
        ("gguf", "--bits 4", 0.116, 0.082),
        ("compressed-tensors", "--type INT4:128", 0.036, 0.032),
        ("roll", "--type Q4_K", 0.222, 0.195),
        ("roll", "--type INT4", 0.253, 0.253),
        ("roll", "--type TCQ4", 0.338, 0.244),
    ],
)
def test_feedback_lowers_the_divergence(cli, made, target, budget, share_of_diagonal, share_of_none):
    guides = {name: ("--stats", made / f"{name}.stats") for name in ("whole", "diagonal")} | {"none": ()}
    paths = [name + SUFFIXES[target] for name in guides]
    for path, guide in zip(paths, guides.values(), strict=True):
        cli("quantize", made / "model", "--target", target, *budget.split(), *guide, "-o", path)
    scores = cli.json("eval", *paths, "--against", made / "model", "--text", made / "held-out.txt")["artifacts"]
    feedback, diagonal, none = (score["kl"] for score in scores)
    assert [score["bytes"] for score in scores] == pytest.approx([scores[0]["bytes"]] * 3, rel=0.01)
    assert 0 < feedback / diagonal < MARGIN * share_of_diagonal
    assert feedback / none < MARGIN * share_of_none
