"""Reading a GGUF file: ours, or anyone's."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...formats import FORMATS
from ...formats.block import BlockFormat
from ...models.language import LanguageModel
from ...models.padding import padded
from ...models.parameters import HEAD, Padding, Part
from ...runtime.errors import DamagedError, InputError
from ...sources.file_type import file_type
from ...sources.gguf.header import Header, Scalar, TensorInfo, read_header
from ...sources.gguf.parts import named_parts, read_whole, whole_path
from ...sources.gguf.tensors import decoded, stored_rows
from ...sources.gguf.types import ggml_type
from ...sources.tensor import as_matrix
from ..artifact import Artifact, Checksums, Encoding, Files, OtherModelError, Overhead, Restorable, StoredTensor
from ..origins import KEY, FileTensor, Origins, read_origins, restorables_of
from . import labels, memory
from .container import HEADER_CHECKSUM, TENSOR_CHECKSUMS
from .outline import Outline, TensorOutline

_SCALING = re.compile(r"\.scaling\.(?!yarn_beta|yarn_truncate|finetuned)")
"""The keys that change a model by being left out."""


class GgufFile(Artifact):
    marks, runs_in_llama_cpp = (HEADER_CHECKSUM, TENSOR_CHECKSUMS), True

    @classmethod
    def find(cls, path: Path) -> Files | None:
        if path.is_dir() or not (path.suffix == ".gguf" or file_type(path).container == "gguf" or cls.marked(path)):
            return None
        parts = named_parts(path)
        return Files(path, whole_path(path) if parts[1:] else path, parts)

    @cached_property
    def _header(self) -> Header:
        return read_whole(self.path)

    @property
    def label(self) -> str | None:
        return labels.label_of(self._header.metadata.get(labels.KEY))

    def overhead(self, context: int | None) -> Overhead:
        tensors = [TensorOutline(info.name, info.shape) for info in self._header.tensors]
        return memory.overhead(Outline.of(self._header.metadata, tensors), context)

    @cached_property
    def _infos(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in self._header.tensors}

    @cached_property
    def _formats(self) -> dict[int, BlockFormat]:
        return {format.ggml_type: format for format in FORMATS.values() if isinstance(format, BlockFormat)}

    @cached_property
    def _origins(self) -> Origins:
        return read_origins(self.path, self._header.metadata.get(KEY))

    def _padding(self, info: TensorInfo) -> Padding | None:
        origin = self._origins.of(info.name)
        padding = origin.padding if origin else None
        if padding and (len(info.shape) < -padding.axis or info.shape[padding.axis] != padding.to):
            raise InputError(f"{info.path}: {info.name} is not of the shape that it was padded to; build it again")
        return padding

    def _shape(self, info: TensorInfo) -> tuple[int, ...]:
        padding = self._padding(info)
        return padding.stripped(info.shape) if padding else info.shape

    def checksums(self, file: Path) -> Checksums:
        header = read_header(file)
        header_digest = header.metadata.get(HEADER_CHECKSUM)
        slots = header.metadata.get(TENSOR_CHECKSUMS)
        if any(span.start >= header.file_bytes for span in header.spans().values()):
            raise DamagedError("it is cut short")
        if not isinstance(header_digest, bytes) or not isinstance(slots, bytes):
            raise DamagedError("its checksums are missing")
        with file.open("rb") as opened:
            blank = opened.read(min(header.bytes, header.file_bytes)).replace(
                header_digest, bytes(len(header_digest)), 1
            )
        intact = hashlib.sha256(blank).digest() == header_digest
        in_header = () if intact else ("its header does not match its checksum",)
        wanted = {info.name: slots[32 * i : 32 * i + 32].hex().encode() for i, info in enumerate(header.tensors)}
        return Checksums(header.spans(), wanted, in_header)

    def _encoding(self, info: TensorInfo, expert: int | None = None) -> Encoding:
        """The `gguf` package decodes the formats that we lack."""
        if not math.prod(info.shape):
            raise InputError(f"{self.path}: {info.name} is empty")
        format = self._formats.get(info.ggml_type)
        data = stored_rows(info) if format else decoded(info)
        if expert is not None:
            data = data.part(f"{info.name}#{expert}", range(expert * info.shape[1], (expert + 1) * info.shape[1]))
        return Encoding(data, format, padding=self._padding(info))

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        """A file that does not say where its tensors came from gives them in F32, under its own names."""
        if language:
            return list(self._of_model(language))
        in_file = {
            name: FileTensor(self._shape(info), partial(self._encoding, info)) for name, info in self._infos.items()
        }
        return restorables_of(self.path, self._origins, in_file)

    def _of_model(self, language: LanguageModel) -> Iterator[Restorable]:
        parts: list[Part] = [parameter for parameter in language.parameters if parameter.role != HEAD]
        head = language.family.head()
        if head.standard_name in self._infos:
            parts.append(replace(head, shape=language.embedding.shape))
        for part in parts:
            info = self._infos.get(part.standard_name)
            shape = (part.expert.of, *part.shape) if part.expert else part.shape
            if info is None or self._shape(info) != shape:
                fault = f"has the shape {list(info.shape)}, not {list(shape)}" if info else "is missing"
                raise OtherModelError(f"{self.path}: {part.standard_name} {fault}")
            encoding = self._encoding(info, part.expert.number if part.expert else None)
            yield Restorable(part.name, "F32", part.shape, (encoding,), part.steps)
        known = {part.standard_name for part in parts}
        if extra := [name for name in self._infos if name.startswith("blk.") and name not in known]:
            raise OtherModelError(f"{self.path}: the source has no {extra[0]}")

    def differences(self, language: LanguageModel) -> list[str]:
        def differs(stated: object, wanted: object) -> bool:
            if isinstance(stated, list | tuple):  # One for each layer, or for each axis.
                each = wanted if isinstance(wanted, list) else [wanted] * len(stated)
                return len(each) != len(stated) or any(map(differs, stated, each))
            if isinstance(stated, float) and isinstance(wanted, float):
                return not math.isclose(stated, wanted, rel_tol=1e-5)
            return stated != wanted

        metadata = self._header.metadata
        tokens = language.tokenizer.tokens
        wrong = []
        for key, wanted in padded(language, self._origins.padded or {}).settings.items():
            if_absent = None if _SCALING.search(key) else wanted
            if differs(metadata.get(key, if_absent), wanted):
                wrong.append(key)
        for name, values in language.constants.items():
            info = self._infos.get(name)
            stored = decoded(info).read(range(as_matrix(info.shape)[0])) if info else np.empty(0)
            if stored.shape != (1, len(values)) or not np.allclose(stored, values, rtol=1e-4):
                wrong.append(name)
        listed = metadata.get("tokenizer.ggml.tokens")
        known = dict(enumerate(listed)) if isinstance(listed, list) else {}
        # Converters spell a few added tokens each in their own way.
        if sum(known.get(id) != text for id, text in tokens.items()) > len(tokens) / 20:
            wrong.append("the tokens")
        return wrong

    @property
    def source_name(self) -> str:
        return str(self._header.metadata.get("general.name", ""))

    def stored_tensors(self) -> list[StoredTensor]:
        spans = cache(lambda path: read_header(path).spans())

        def stored(info: TensorInfo) -> StoredTensor:
            if info.offset > info.path.stat().st_size:
                raise DamagedError(f"{info.path}: it is cut short at {info.name}; download or build it again")
            kind = ggml_type(info.ggml_type)
            size = stored_rows(info).bytes if kind else len(spans(info.path)[info.name])
            format = kind.name if kind else f"type {info.ggml_type}"
            return StoredTensor(name=info.name, format=format, shape=info.shape, offset=info.offset, bytes=size)

        return list(map(stored, self._header.tensors))

    def listing(self) -> dict[str, Any]:
        metadata = self._header.metadata.items()
        keys = {key: value if isinstance(value, Scalar) else f"[{len(value)} items]" for key, value in metadata}
        # JSON has no NaN.
        keys |= {
            key: str(value) for key, value in keys.items() if isinstance(value, float) and not math.isfinite(value)
        }
        return {"metadata": keys} | super().listing()
