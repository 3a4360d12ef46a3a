"""llama.cpp's importance matrices, as GGUF or in the older binary layout: mean squared inputs, by column."""

import math
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from ..formats.arrays import Floats
from ..models import Model
from ..models.parameters import Parameter
from ..runtime import limits
from ..runtime.errors import InputError, some
from ..runtime.observer import warn
from ..sources.gguf.header import read_header
from .matrix import MatrixStatistics
from .references import ImatrixRef

_SUMS = ".in_sum2"
_MOST_NAME_BYTES = 4096
_OTHER_SPELLINGS = {
    "attn_kv_b": "attn_k_b",
    "attn_k_b": "attn_kv_b",
    "attn_v_b": "attn_kv_b",
    "output": "token_embd",
}
"""What one conversion of a model has, and what another conversion of the same model has in its place."""
_SAME_INPUT = {
    "attn_qkv": "attn_q",
    "attn_q": "attn_qkv",
    "attn_k": "attn_qkv",
    "attn_v": "attn_qkv",
    "ffn_gate_up_exps": "ffn_up_exps",
    "ffn_gate_exps": "ffn_gate_up_exps",
    "ffn_up_exps": "ffn_gate_up_exps",
}
"""A converter may fuse matrices that read one input. The values of either form then serve the other."""
_Places = dict[str, tuple[int, int]]
"""By name: the offset of its values, and their number."""


class Imatrix:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # The places come first, so that a large file of another kind is never read whole.
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                places = _in_gguf(path) if file.read(4) == b"GGUF" else _in_old_layout(file, size)
            whole = all(offset + 4 * count <= size for offset, count in places.values())
            data = path.read_bytes() if places and whole else b""
            self._sums = {name: np.frombuffer(data, np.float32, count, at) for name, (at, count) in places.items()}
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        except (ValueError, OverflowError, struct.error):
            self._sums = {}
        if not self._sums:
            raise InputError(f"{path}: not a whole importance matrix; give a file that llama-imatrix wrote")
        self.digest = xxhash.xxh3_128_hexdigest(data)

    def __contains__(self, name: str) -> bool:
        return name in self._sums or _respelt(name, _SAME_INPUT) in self._sums

    def _sums_of(self, name: str) -> Floats:
        stored = name if name in self._sums else _respelt(name, _SAME_INPUT)
        return self._sums.get(stored, np.empty(0, np.float32))

    def check(self, model: Model) -> None:
        """Refuses another model's, as far as shapes tell."""
        if not model.has_standard_names:
            raise InputError(
                f"{self.path}: it names tensors as GGUF does, and those names are not known for "
                f"{model.source.model}; give the model as a GGUF file, or give --stats instead"
            )
        parameters = model.description("given an importance matrix").parameters
        matrices = {parameter.standard_name: parameter for parameter in parameters if parameter.role.matrix}
        for name in filter(self.__contains__, matrices):
            self._check_length(matrices[name])
        names = {parameter.standard_name for parameter in parameters}
        if strangers := [name for name in self._sums if names.isdisjoint(_spellings(name))]:
            raise self._of_another_model(f"it has values for {some(strangers)}, which this model lacks")
        gates = [name for name in matrices if name.endswith(".ffn_gate.weight") and name not in self]
        if ungated := [name for name in gates if name.replace("ffn_gate", "ffn_up") in self]:
            raise self._of_another_model(f"its layers lack {some(ungated)}")

        # llama-imatrix does not run the layers that draft further tokens.
        drafting = {parameter.layer for parameter in parameters if ".nextn." in parameter.standard_name}
        layers = {name: matrix.layer for name, matrix in matrices.items() if matrix.layer is not None}
        depth = max((layer + 1 for layer in layers.values() if layer not in drafting), default=0)
        measured = max((layer + 1 for name, layer in layers.items() if name in self), default=0)
        if measured < depth:
            raise self._of_another_model(f"it ends after {measured} of this model's {depth} layers")
        if lacking := [name for name in layers if name not in self]:
            warn(f"{self.path} has nothing for {some(lacking)}, so they go by their weights alone")

    def _check_length(self, matrix: Parameter) -> None:
        name, columns = matrix.standard_name, matrix.shape[-1]
        stacked = matrix.expert.of if matrix.expert else math.prod(matrix.shape[:-2])
        length = len(self._sums_of(name))
        if length == stacked * columns or (length == columns and not matrix.expert):
            return
        if matrix.expert and length % columns == 0:
            raise self._of_another_model(f"it has values for {length // columns} experts of {name}, not {stacked}")
        raise self._of_another_model(f"it has {length} values for {name}, not {stacked * columns}")

    def _of_another_model(self, cause: str) -> InputError:
        return InputError(
            f"{self.path}: {cause}, so it is another model's; run llama-imatrix on this model, or leave out --imatrix"
        )

    def reference_for(self, parameter: Parameter) -> ImatrixRef | None:
        if parameter.standard_name not in self:
            return None
        return ImatrixRef(imatrix=parameter.standard_name, expert=parameter.expert and parameter.expert.number)

    def read(self, reference: ImatrixRef, shape: tuple[int, int]) -> MatrixStatistics:
        """Up to a factor. A stack has each expert's values in turn."""
        name, expert, columns = reference.imatrix, reference.expert, shape[1]
        sums = self._sums_of(name)
        if expert is not None and len(sums) % columns == 0:
            sums, name = sums[expert * columns : (expert + 1) * columns], f"expert {expert} of {name}"
        if len(sums) != columns:
            raise self._of_another_model(f"it has {len(sums)} values for {name}, not {columns}")
        if not np.all(np.isfinite(sums) & (sums >= 0)):
            raise InputError(f"{self.path}: {name} has negative or non-finite values; run llama-imatrix again")
        return MatrixStatistics(sums) if sums.any() else MatrixStatistics(note="no token reached it")


def _spellings(name: str) -> tuple[str, ...]:
    return name, _respelt(name, _SAME_INPUT), _respelt(name, _OTHER_SPELLINGS)


def _respelt(name: str, kinds: Mapping[str, str]) -> str:
    return re.sub(r"\w+(?=\.weight$)", lambda kind: kinds.get(kind[0], kind[0]), name)


def _in_gguf(path: Path) -> _Places:
    return {
        tensor.name.removesuffix(_SUMS): (tensor.offset, math.prod(tensor.shape))
        for tensor in read_header(path).tensors
        if tensor.name.endswith(_SUMS) and tensor.ggml_type == 0
    }


def _in_old_layout(file: BinaryIO, size: int) -> _Places:
    """A count; then for each tensor its name, a number of calls, and its values."""

    def number(most: int = 1 << 32) -> int:
        value = int(struct.unpack("<I", file.read(4))[0])
        if value > most:
            raise ValueError("the file is of another kind, or damaged")
        return value

    file.seek(0)
    places = {}
    for _ in range(number(min(size // 12, limits.TENSORS.most))):
        name, _calls, count = file.read(number(_MOST_NAME_BYTES)).decode(), number(), number()
        places[name] = (file.tell(), count)
        file.seek(4 * count, os.SEEK_CUR)
    return places
