"""Reading a folder of safetensors files: ours, or anyone's."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ...runtime.documents import load_json
from ...runtime.errors import DamagedError, InputError
from ...sources.safetensors.file import read_metadata, read_tensors
from ...sources.safetensors.shards import find_tensors
from ...sources.tensor import Tensor
from ..artifact import Artifact, Checksums, Files, StoredTensor
from ..layout import FILE_NAME
from ..safetensors_header import sealed_checksums
from .modules import Module
from .weights_file import COMPANIONS

_DAMAGED = "its header is damaged, or it is cut short; copy or build it again"


class Folder(Artifact):
    @abstractmethod
    def modules_of(self, tensors: Sequence[Tensor]) -> Mapping[str, Module]:
        """In the order in which their codes are given."""

    @classmethod
    def find(cls, path: Path) -> Files | None:
        if cls.marked(path):
            if not path.match("model*.safetensors"):
                raise InputError(f"{path}: it is one file of a quantized model's folder; give that folder")
            path = path.parent
        path = path.resolve() if path.name in ("", "..") else path
        files = sorted(path.glob("model*.safetensors"))
        files = list(filter(cls.marked, files)) or files
        if not files:
            return None
        if count := re.search(r"-of-(\d{5})\.safetensors$", files[0].name):
            files = sorted({*files, *(path / f"model-{n + 1:05}{count[0]}" for n in range(int(count[1])))})
        return Files(path, path, files)

    def stated(self, key: str) -> str:
        """The value of a key in the metadata of our files."""
        try:
            return str(read_metadata(self.ours[0])[key])
        except (InputError, KeyError, TypeError) as error:
            raise DamagedError(f"{self.ours[0]}: {_DAMAGED}") from error

    def listed(self, key: str) -> dict[str, str]:
        try:
            return {name: str(text) for name, text in load_json(self.stated(key), self.path).items()}
        except (InputError, ValueError, AttributeError) as error:
            raise DamagedError(f"{self.ours[0]}: {_DAMAGED}") from error

    def companions(self) -> dict[str, str]:
        listed = self.listed(COMPANIONS) if self.ours else {}
        return {name: digest for name, digest in listed.items() if re.fullmatch(FILE_NAME, name)}

    def checksums(self, file: Path) -> Checksums:
        try:
            wholes = [module.whole for module in self.modules_of(read_tensors(file)).values()]
        except InputError as error:
            raise DamagedError(f"{file}: {_DAMAGED}") from error
        return sealed_checksums(self.marks[0], file, wholes)

    @cached_property
    def modules(self) -> Mapping[str, Module]:
        if self.ours:
            return self.modules_of([tensor for file in self.files for tensor in read_tensors(file)])
        return self.modules_of(list(find_tensors(self.path, None).values()))

    def stored_tensors(self) -> list[StoredTensor]:
        return [
            StoredTensor(
                name=name,
                format=module.format,
                shape=module.shape,
                bytes=module.whole.bytes,
                file=module.codes.path.name,
            )
            for name, module in self.modules.items()
        ]
