"""The TensorRoll operator on one array. It takes the same road as a checkpoint, through a temporary one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike

from ..formats.arrays import Floats
from ..planning.budget import Budget
from ..planning.document import TensorPlan
from ..planning.request import PlanOptions
from ..runtime.errors import InputError
from ..sources import open_checkpoint
from ..sources.windows import read_window
from ..targets.safetensors_header import Entry, lay_out
from .plan import plan
from .quantize import quantize
from .restore import restore

_NAME = "T"


class TensorRoll:
    """Halves `T` along `axis`, up to `depth` times, and keeps a split only where the halves beat the whole.

    A budget covers a container that holds only this tensor, with its header of some hundred bytes.
    """

    def __init__(
        self, T: ArrayLike, axis: int = 0, depth: int = 1, rank: int | None = None, quantum_policy: str = "auto"
    ) -> None:
        try:
            self._values = np.array(T, "<f4", order="C")
        except (TypeError, ValueError) as error:
            raise InputError(f"TensorRoll takes an array of numbers: {error}") from error
        self._options = PlanOptions(target="roll", axis=axis, depth=depth, rank=rank, quantum_policy=quantum_policy)

    @contextmanager
    def _saved(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            header = lay_out({}, [Entry(_NAME, "F32", self._values.shape, self._values.nbytes)]).header
            path = Path(folder, "tensor.safetensors")
            path.write_bytes(header + self._values.tobytes())
            yield path

    def plan(self, budget: Budget) -> TensorPlan:
        """The tree: a `decision` with its `bytes` and relative `loss`, and for a `SPLIT` its two `halves`."""
        with self._saved() as path:
            return plan(path, budget, self._options).tensors[_NAME]

    def apply(self, budget: Budget) -> Floats:
        """The values that come back once it has been stored within the budget."""
        with self._saved() as path:
            rolled, restored = path.with_name("rolled.safetensors"), path.with_name("restored.safetensors")
            quantize(path, rolled, budget, self._options)
            restore(rolled, restored)
            return read_window(open_checkpoint(restored).tensors[_NAME], None)
