"""A few megabytes of a real model, small enough to carry to a host with no network."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from peer import local_folder

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.sources.tensor import widened

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.15.mlp.down_proj.weight"
FOLDER = Path(__file__).parents[1] / ".tools" / "sample"
SIDE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def fetched() -> Path:
    if not (FOLDER / "weights.npy").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        for name in SIDE_FILES:
            shutil.copyfile(local_folder(MODEL) / name, FOLDER / name)
        tensor = open_model(MODEL).tensor(TENSOR)
        np.save(FOLDER / "weights.npy", widened(tensor.read(range(tensor.shape[0]))).astype(np.float16))
    return FOLDER


def weights(*shape: int) -> NDArray[np.float16]:
    return np.resize(np.load(fetched() / "weights.npy"), shape)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(fetched())
