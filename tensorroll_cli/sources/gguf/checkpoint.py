"""A GGUF file as the source of weights, whatever its architecture."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...runtime.errors import DamagedError, InputError, some
from ..checkpoint import Checkpoint
from ..file_type import file_type
from ..location import Location
from ..tensor import DTYPE_BITS, Tensor
from .header import Header
from .identity import identified
from .parts import gguf_files_in, model_in, named_parts, read_whole
from .tensors import decoded, stored

NEARLY_EXACT = "Q8_0"
"""It loses so little that it can stand for the original. Encoding a narrower type again would add to its error."""
_OTHER_WEIGHTS = ("*.safetensors.index.json", "pytorch_model*.bin", "consolidated*.pth")
"""A folder with these is a checkpoint, and a GGUF file in it is only something that was made from it."""


class GgufCheckpoint(Checkpoint):
    suffix = ".gguf"

    def __init__(self, location: Location) -> None:
        if location.file is None:
            file = model_in(location.folder)
            location = replace(location, file=file, source=location.source.model_copy(update={"model": str(file)}))
        super().__init__(location)
        self.path = path = Path(self.source.model)
        if missing := [part.name for part in named_parts(path) if not part.exists()]:
            raise InputError(f"{path}: its part {missing[0]} is missing; keep the parts together")
        self.source = identified(self.source, path, self.header.metadata)

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's worker has no use for the vocabulary."""
        return {key: value for key, value in vars(self).items() if key != "header"}

    @classmethod
    def claims(cls, location: Location) -> bool:
        if file := location.file:
            return file.suffix.lower() == cls.suffix or file_type(file).container == "gguf"
        has_others = any(any(location.folder.glob(pattern)) for pattern in _OTHER_WEIGHTS)
        return bool(gguf_files_in(location.folder)) and not (has_others or location.source.hub_revision)

    @cached_property
    def header(self) -> Header:
        return read_whole(self.path)

    def read_tensors(self) -> dict[str, Tensor]:
        if twice := [name for name, count in Counter(info.name for info in self.header.tensors).items() if count > 1]:
            raise DamagedError(f"{self.path}: it has {some(twice)} twice; convert the model again")
        return {info.name: stored(info) for info in self.header.tensors}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        close = [info for info in self.header.tensors if self.stored[info.name].dtype == NEARLY_EXACT]
        return self.stored | {info.name: decoded(info) for info in close}

    def side_file(self, name: str) -> dict[str, Any]:
        """Its header says all; a config beside it may be any model's."""
        return {}

    def refuse_quantized(self) -> None:
        if packed := [tensor for tensor in self.tensors.values() if tensor.dtype not in DTYPE_BITS]:
            example = f"{packed[0].name} is {packed[0].dtype}"
            raise InputError(
                f"{self.path} is already quantized in part ({example}), which only a .gguf can take over; "
                "write one, or give the F32, F16 or BF16 original"
            )

    def files(self) -> list[Path]:
        return named_parts(self.path)
