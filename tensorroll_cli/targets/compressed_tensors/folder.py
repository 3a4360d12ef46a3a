"""Reading a compressed-tensors folder: ours, or anyone's with integer or FP8 weights by groups or by rows."""

import re
from pathlib import Path

from ...formats.group import group_format
from ...models.language import LanguageModel
from ...runtime.documents import load_json
from ...runtime.errors import DamagedError, InputError
from ...sources.safetensors.file import read_metadata, read_tensors
from ...sources.safetensors.shards import find_tensors
from ..artifact import Artifact, Checksums, Encoding, Files, Restorable, StoredTensor
from ..layout import FILE_NAME
from ..safetensors_header import sealed_checksums
from .modules import Module, modules_of
from .weights_file import CHECKSUMS, COMPANIONS, SOURCE_DTYPES

_DAMAGED = "its header is damaged, or it is cut short; copy or build it again"


class Folder(Artifact):
    marks = (CHECKSUMS,)

    @classmethod
    def find(cls, path: Path) -> Files | None:
        if cls.marked(path):
            if not path.match("model*.safetensors"):
                raise InputError(f"{path}: it is one file of a compressed-tensors folder; give that folder")
            path = path.parent
        path = path.resolve() if path.name in ("", "..") else path
        files = sorted(path.glob("model*.safetensors"))
        if not (files := list(filter(cls.marked, files)) or files):
            return None
        if count := re.search(r"-of-(\d{5})\.safetensors$", files[0].name):
            files = sorted({*files, *(path / f"model-{n + 1:05}{count[0]}" for n in range(int(count[1])))})
        return Files(path, path, files)

    def _listed(self, key: str) -> dict[str, str]:
        try:
            return {name: str(text) for name, text in load_json(read_metadata(self.ours[0])[key], self.path).items()}
        except (InputError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{self.ours[0]}: {_DAMAGED}") from error

    def companions(self) -> dict[str, str]:
        listed = self._listed(COMPANIONS) if self.ours else {}
        return {name: digest for name, digest in listed.items() if re.fullmatch(FILE_NAME, name)}

    def checksums(self, file: Path) -> Checksums:
        try:
            wholes = [module.whole for module in modules_of(read_tensors(file)).values()]
        except InputError as error:
            raise DamagedError(f"{file}: {_DAMAGED}") from error
        return sealed_checksums(CHECKSUMS, file, wholes)

    def _modules(self) -> dict[str, Module]:
        if self.ours:
            return modules_of([tensor for file in self.files for tensor in read_tensors(file)])
        return modules_of(list(find_tensors(self.path, None).values()))

    def _encoding(self, module: Module) -> Encoding:
        if not module.quantized:
            return Encoding(module.codes)
        if not (self.ours and module.scale_dtype):
            return Encoding(module.decoded())
        return Encoding(module.whole, group_format(module.format, module.shape[-1], module.scale_dtype))

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        modules, dtypes = self._modules(), {"": "F32"} if language else self._listed(SOURCE_DTYPES)
        if language:
            wanted = {one.name for one in (*language.modules, language.family.head())}
            modules = {name: one for name, one in modules.items() if language.family.bare_name(name) in wanted}
        if embedding := next((one for name, one in modules.items() if one.is_embedding), None):
            modules |= {name: embedding for name in dtypes if name and name not in modules}
        return [
            Restorable(name, dtypes.get(name, dtypes.get("", "")), one.shape, (self._encoding(one),))
            for name, one in modules.items()
        ]

    def stored_tensors(self) -> list[StoredTensor]:
        return [
            StoredTensor(name=name, format=one.format, shape=one.shape, bytes=one.whole.bytes, file=one.codes.path.name)
            for name, one in self._modules().items()
        ]
