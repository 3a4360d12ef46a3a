"""What the targets share that are a folder as the Hub has them: safetensors files, a config and the tokenizer."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from ...formats import FORMATS
from ...formats.protocol import ScaleDtype
from ...models import Model
from ...models.parameters import Parameter
from ...runtime.errors import InputError
from ...sources import side_files
from ...sources.location import Source
from ...sources.private import without_private
from ...sources.safetensors.shards import INDEX, SINGLE
from ..layout import Layout, Stored
from ..safetensors_header import seal
from ..shards import Shard, divide, joined, most_shards
from ..stacks import stacked
from ..target import FlatTarget, TargetOptions
from . import weights_file
from .weights_file import Run

FLOATS = {name: FORMATS[name] for name in ("F16", "BF16", "F32")}


class FolderTarget(FlatTarget):
    suffix, joins_parts = "", True
    framework: ClassVar[str]
    """What its files say under `format`."""

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        self.language = model.language(f"written as {self.name}")
        super().__init__(model, source, options)
        dtypes = Counter(one.source.dtype for one in self.language.parameters if one.role.matrix)
        self.dtype = dtypes.most_common(1)[0][0]
        self.scale_dtype: ScaleDtype = "F16" if list(dtypes) == ["F16"] else "BF16"

    @abstractmethod
    def run_of(self, tensor: Stored) -> Run:
        """Refuses a tensor, or a whole stack, that it cannot hold."""

    @abstractmethod
    def config(self, tensors: Sequence[Stored]) -> dict[str, Any]: ...

    @abstractmethod
    def origins(self) -> dict[str, str]:
        """The metadata that `restore` needs."""

    @classmethod
    def accepted(cls, options: TargetOptions) -> TargetOptions:
        if options.pre_tokenizer:
            raise InputError(f"--pre-tokenizer is for GGUF, and {cls.name} keeps the tokenizer's files; leave it out")
        return options

    @classmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        return seal(cls.reader.marks[0], header, digests)

    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        most = limit or sum(2 * one.source.bytes for one in parameters)
        shards = most_shards(most, self.options.split_bytes, len(parameters))
        # A stack has as many matrices as its last one's slices reach.
        stacks = {(place := self.place(one)).tensor: (one, place.slices and place.slices[0]) for one in parameters}
        return shards * self._empty_bytes + sum(
            weights_file.entry_bytes(name, (*(last or ())[1:], *one.shape), one.role.matrix or bool(last), most)
            for name, (one, last) in stacks.items()
        )

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        checkpoint = self.model.checkpoint
        return side_files.companions(checkpoint.folder, checkpoint.side_paths(), needs_tokenizer=True)

    @cached_property
    def _empty_bytes(self) -> int:
        companions = dict.fromkeys([*self._companions, "config.json", INDEX], b"")
        return self._lay_out([], companions).bytes + 8  # The header is padded.

    @cached_property
    def _metadata(self) -> dict[str, str]:
        ours = {f"tensorroll.source_{key}": value for key, value in self.source.facts.items()}
        if "format" in (given := dict(self.options.metadata or ())):
            raise InputError("--metadata format: runtimes read this key, so it cannot be set")
        return {"format": self.framework} | ours | self.origins() | given

    def _lay_out(self, runs: Sequence[Run], companions: dict[str, bytes]) -> Layout:
        return weights_file.lay_out(self.reader.marks[0], runs, self._metadata, companions)

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        stacks = stacked(tensors, self.name)
        wholes, runs = [one for one, _ in stacks], {one.name: self.run_of(one)._replace(parts=n) for one, n in stacks}
        most = sum(run.bytes for run in runs.values())

        def adds(one: Stored) -> int:
            return runs[one.name].bytes + weights_file.entry_bytes(one.name, one.shape, True, most)

        parts = divide(wholes, self.options.split_bytes, adds, self._empty_bytes, self._empty_bytes)
        names = (
            [f"model-{n + 1:05}-of-{len(parts):05}.safetensors" for n in range(len(parts))] if parts[1:] else [SINGLE]
        )
        named = {name: [runs[one.name] for one in own] for name, own in zip(names, parts, strict=True)}
        config = without_private(self.config(wholes))
        if not (config.get("dtype") or config.get("torch_dtype")):  # A runtime would guess it from the stored ones.
            config["dtype"] = {"F16": "float16", "BF16": "bfloat16"}.get(self.dtype, "float32")
        companions = {"config.json": _json(config)} | self._companions
        if parts[1:]:
            homes = {entry.key: name for name, own in named.items() for run in own for entry in run.entries}
            companions[INDEX] = _json({"metadata": {"total_size": most}, "weight_map": homes})
        shards = [Shard(name, self._lay_out(own, companions)) for name, own in named.items()]
        return joined([*shards, *(Shard(name, Layout(data, (), len(data))) for name, data in companions.items())])


def _json(data: object) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"
