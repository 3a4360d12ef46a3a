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
from ..shards import Shard, divide, joined, most_shards, small_files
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
        dtypes = Counter(parameter.source.dtype for parameter in self.language.parameters if parameter.role.matrix)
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
        most = limit or sum(2 * parameter.source.bytes for parameter in parameters)
        shards = most_shards(most, self.options.split_bytes, len(parameters))
        shapes = {}
        # A stack's last matrix overwrites the others, and its slices say how many there are.
        for parameter in parameters:
            place = self.place(parameter)
            last = place.slices and place.slices[0]
            shape = (last[1], *parameter.shape) if last else parameter.shape
            shapes[place.tensor] = shape, parameter.role.matrix or bool(last)
        return shards * self._empty_bytes + sum(
            weights_file.entry_bytes(name, shape, quantizable, most) for name, (shape, quantizable) in shapes.items()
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
        given = dict(self.options.metadata or ())
        if "format" in given:
            raise InputError("--metadata format: runtimes read this key, so it cannot be set")
        return {"format": self.framework} | ours | self.origins() | given

    def _lay_out(self, runs: Sequence[Run], companions: dict[str, bytes]) -> Layout:
        return weights_file.lay_out(self.reader.marks[0], runs, self._metadata, companions)

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        stacks = stacked(tensors, self.name)
        wholes = [tensor for tensor, _ in stacks]
        runs = {tensor.name: self.run_of(tensor)._replace(parts=count) for tensor, count in stacks}
        most = sum(run.bytes for run in runs.values())

        def adds(tensor: Stored) -> int:
            return runs[tensor.name].bytes + weights_file.entry_bytes(tensor.name, tensor.shape, True, most)

        parts = divide(wholes, self.options.split_bytes, adds, self._empty_bytes, self._empty_bytes)
        is_split = len(parts) > 1
        names = [SINGLE]
        if is_split:
            names = [f"model-{number + 1:05}-of-{len(parts):05}.safetensors" for number in range(len(parts))]
        named = {name: [runs[tensor.name] for tensor in part] for name, part in zip(names, parts, strict=True)}
        config = without_private(self.config(wholes))
        if not (config.get("dtype") or config.get("torch_dtype")):  # A runtime would guess it from the stored ones.
            config["dtype"] = {"F16": "float16", "BF16": "bfloat16"}.get(self.dtype, "float32")
        companions = {"config.json": _json(config)} | self._companions
        if is_split:
            homes = {entry.key: name for name, file_runs in named.items() for run in file_runs for entry in run.entries}
            companions[INDEX] = _json({"metadata": {"total_size": most}, "weight_map": homes})
        shards = [Shard(name, self._lay_out(file_runs, companions)) for name, file_runs in named.items()]
        return joined([*shards, *small_files(companions)])


def _json(data: object) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"
