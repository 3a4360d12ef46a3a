"""A source: a folder with a NumPy file for each tensor."""

import numpy as np

from tensorroll_cli.sources.checkpoint import Checkpoint
from tensorroll_cli.sources.tensor import Tensor


class NpyCheckpoint(Checkpoint):
    suffix = ".npy"

    def read_tensors(self):
        arrays = {path: np.load(path, mmap_mode="r") for path in sorted(self.folder.glob("*.npy"))}
        return {
            path.stem: Tensor(path.stem, "F32", array.shape, path, array.offset, array.nbytes)
            for path, array in arrays.items()
        }
