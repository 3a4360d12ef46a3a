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
from ..artifact import AGAINST, Artifact, Checksums, Encoding, Files, Overhead, Restorable, StoredTensor
from ..origins import KEY, Held, Origins, read_origins, restorables_of
from . import labels, memory
from .container import HEADER_CHECKSUM, TENSOR_CHECKSUMS
from .outline import Outline, Shaped

_SCALING = re.compile(r"\.scaling\.(?!yarn_beta|yarn_truncate|finetuned)")
"""The keys that change a model by being left out."""


class GgufFile(Artifact):
    marks, runs_in_llama_cpp = (HEADER_CHECKSUM, TENSOR_CHECKSUMS), True

    @classmethod
    def find(cls, path: Path) -> Files | None:
        if path.is_dir() or not (path.suffix == ".gguf" or file_type(path).container == "gguf" or cls.marked(path)):
            return None
        return Files(path, whole_path(path) if (parts := named_parts(path))[1:] else path, parts)

    @cached_property
    def _header(self) -> Header:
        return read_whole(self.path)

    @property
    def label(self) -> str | None:
        return labels.label_of(self._header.metadata.get(labels.KEY))

    def overhead(self, context: int | None) -> Overhead:
        tensors = [Shaped(info.name, info.shape) for info in self._header.tensors]
        return memory.overhead(Outline.of(self._header.metadata, tensors), context)

    @cached_property
    def _infos(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in self._header.tensors}

    @cached_property
    def _formats(self) -> dict[int, BlockFormat]:
        return {one.ggml_type: one for one in FORMATS.values() if isinstance(one, BlockFormat)}

    @cached_property
    def _origins(self) -> Origins:
        return read_origins(self.path, self._header.metadata.get(KEY))

    def _padding(self, info: TensorInfo) -> Padding | None:
        padding = origin.padding if (origin := self._origins.of(info.name)) else None
        if padding and (len(info.shape) < -padding.axis or info.shape[padding.axis] != padding.to):
            raise InputError(f"{info.path}: {info.name} is not of the shape that it was padded to; build it again")
        return padding

    def _shape(self, info: TensorInfo) -> tuple[int, ...]:
        return padding.stripped(info.shape) if (padding := self._padding(info)) else info.shape

    def checksums(self, file: Path) -> Checksums:
        header = read_header(file)
        own, slots = header.metadata.get(HEADER_CHECKSUM), header.metadata.get(TENSOR_CHECKSUMS)
        if any(span.start >= header.file_bytes for span in header.spans().values()):
            raise DamagedError("it is cut short")
        if not isinstance(own, bytes) or not isinstance(slots, bytes):
            raise DamagedError("its checksums are missing")
        with file.open("rb") as opened:
            blank = opened.read(min(header.bytes, header.file_bytes)).replace(own, bytes(len(own)), 1)
        in_header = ("its header does not match its checksum",) * (hashlib.sha256(blank).digest() != own)
        wanted = {one.name: slots[32 * i : 32 * i + 32].hex().encode() for i, one in enumerate(header.tensors)}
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
        found = {name: Held(self._shape(info), partial(self._encoding, info)) for name, info in self._infos.items()}
        return restorables_of(self.path, self._origins, found)

    def _of_model(self, language: LanguageModel) -> Iterator[Restorable]:
        parts: list[Part] = [one for one in language.parameters if one.role != HEAD]
        if (head := language.family.head()).standard_name in self._infos:
            parts.append(replace(head, shape=language.embedding.shape))
        for part in parts:
            info = self._infos.get(part.standard_name)
            shape = (part.expert.of, *part.shape) if part.expert else part.shape
            if info is None or self._shape(info) != shape:
                found = f"has the shape {list(info.shape)}, not {list(shape)}" if info else "is missing"
                raise InputError(f"{self.path}: {part.standard_name} {found}; {AGAINST}")
            encoding = self._encoding(info, part.expert.number if part.expert else None)
            yield Restorable(part.name, "F32", part.shape, (encoding,), part.steps)
        known = {part.standard_name for part in parts}
        if extra := [name for name in self._infos if name.startswith("blk.") and name not in known]:
            raise InputError(f"{self.path}: the source has no {extra[0]}; {AGAINST}")

    def differences(self, language: LanguageModel) -> list[str]:
        def differs(found: object, wanted: object) -> bool:
            if isinstance(found, list | tuple):  # One for each layer, or for each axis.
                each = wanted if isinstance(wanted, list) else [wanted] * len(found)
                return len(each) != len(found) or any(map(differs, found, each))
            if isinstance(found, float) and isinstance(wanted, float):
                return not math.isclose(found, wanted, rel_tol=1e-5)
            return found != wanted

        own, tokens = self._header.metadata, language.tokenizer.tokens
        settings = padded(language, self._origins.padded or {}).settings.items()
        wrong = [key for key, one in settings if differs(own.get(key, None if _SCALING.search(key) else one), one)]
        for name, values in language.constants.items():
            info = self._infos.get(name)
            found = decoded(info).read(range(as_matrix(info.shape)[0])) if info else np.empty(0)
            wrong += [name] * (found.shape != (1, len(values)) or not np.allclose(found, values, rtol=1e-4))
        known = dict(enumerate(listed)) if isinstance(listed := own.get("tokenizer.ggml.tokens"), list) else {}
        # Converters spell a few added tokens each in their own way.
        return wrong + ["the tokens"] * (sum(known.get(id) != text for id, text in tokens.items()) > len(tokens) / 20)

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
        keys = {key: one if isinstance(one, Scalar) else f"[{len(one)} items]" for key, one in metadata}
        # JSON has no NaN.
        keys |= {key: str(one) for key, one in keys.items() if isinstance(one, float) and not math.isfinite(one)}
        return {"metadata": keys} | super().listing()
