"""Anyone's GGUF file, decoded back to the layout of the checkpoint that it was made from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from ...formats import FORMATS
from ...formats.hessian import Floats
from ...formats.protocol import RowFormat
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources.gguf.header import TensorInfo
from ...sources.gguf.parts import read_whole
from ..model import Expert, Model, Parameter, Role

Decode = Callable[[NDArray[np.uint8], RowFormat], Floats]
_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"


class GgufWeights:
    def __init__(self, path: Path, parameters: Sequence[Parameter], decode: Decode) -> None:
        """Fails at once unless the file holds this model, whole."""
        header = read_whole(path)
        self.path, self.bytes, self._decode = path, header.file_bytes, decode
        self._metadata = header.metadata
        self._tensors = {tensor.name: tensor for tensor in header.tensors}
        shapes = {s.name: (s.expert.of, *s.shape) if s.expert else s.shape for s in parameters if s.role != Role.HEAD}
        if _HEAD in self._tensors:
            shapes[_HEAD] = shapes[_EMBEDDING]
        for name, shape in shapes.items():
            tensor = self._tensors.get(name)
            if tensor is None or tensor.shape != shape:
                found = f"has the shape {list(tensor.shape)}, not {list(shape)}" if tensor else "is missing"
                raise InputError(f"{path}: {name} {found}; give the checkpoint that it was made from with --against")
            if tensor.offset + self._size(tensor) > tensor.path.stat().st_size:
                raise InputError(f"{tensor.path}: it is cut short at {name}; download or build it again")
        if extra := [name for name in self._tensors if name.startswith("blk.") and name not in shapes]:
            raise InputError(
                f"{path}: the source has no {extra[0]}; give the checkpoint that it was made from with --against"
            )

    def warn_unless_set_up_as(self, model: Model, tokens: Mapping[int, str]) -> None:
        """Its weights are run under the source's settings and tokenizer, and llama.cpp would use the file's own."""

        def differs(found: object, wanted: object) -> bool:
            return (
                not math.isclose(found, wanted, rel_tol=1e-5)
                if isinstance(found, float) and isinstance(wanted, float)
                else found != wanted
            )

        own = self._metadata
        wrong = [
            key
            for key, value in model.settings.items()
            if differs(own.get(key, None if ".scaling." in key else value), value)
        ]
        for name, values in model.constants.items():
            found = self._read(name) if name in self._tensors else np.empty(0)
            wrong += [name] * (found.shape != (len(values),) or not np.allclose(found, values, rtol=1e-4))
        listed = own.get("tokenizer.ggml.tokens")
        known = dict(enumerate(listed)) if isinstance(listed, list) else {}
        # Converters spell a few added tokens each in their own way.
        wrong += ["the tokens"] * (sum(known.get(id) != text for id, text in tokens.items()) > 0.05 * len(tokens))
        if wrong:
            warn(f"{self.path} differs from the source in {some(wrong)}; these figures ignore that; llama.cpp will not")

    def _size(self, tensor: TensorInfo) -> int:
        if tensor.ggml_type not in gguf.GGML_QUANT_SIZES:
            raise InputError(f"{self.path}: {tensor.name} is of the unknown type {tensor.ggml_type}; upgrade `gguf`")
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(tensor.ggml_type)]
        return math.prod(tensor.shape) // block_size * block_bytes

    def _read(self, name: str, expert: Expert | None = None) -> Floats:
        tensor = self._tensors[name]
        if expert:
            start = tensor.offset + expert.number * self._size(tensor) // expert.of
            tensor = replace(tensor, shape=tensor.shape[1:], offset=start)
        kind = gguf.GGMLQuantizationType(tensor.ggml_type)
        blocks = np.fromfile(tensor.path, np.uint8, self._size(tensor), offset=tensor.offset)
        blocks = blocks.reshape(math.prod(tensor.shape[:-1]), -1)
        try:
            values = self._decode(blocks, FORMATS[kind.name]) if kind.name in FORMATS else gguf.dequantize(blocks, kind)
        except NotImplementedError as error:
            raise InputError(
                f"{self.path}: the `gguf` package cannot decode {kind.name}, the type of {name}"
            ) from error
        return values.reshape(tensor.shape)

    def of_head(self) -> Floats:
        return self._read(_HEAD if _HEAD in self._tensors else _EMBEDDING)

    def in_source_order(self, parameter: Parameter) -> Floats:
        values = self.of_head() if parameter.role == Role.HEAD else self._read(parameter.name, parameter.expert)
        if parameter.added:
            values = values - np.float32(parameter.added)
        if parameter.order:
            values = values.reshape(-1, len(parameter.order), *parameter.shape[1:])[
                :, np.argsort(parameter.order)
            ].reshape(parameter.shape)
        return np.ascontiguousarray(values.T) if parameter.transposed else values
