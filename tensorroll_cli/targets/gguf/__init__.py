"""A causal language model as llama.cpp loads it."""

import re
from collections.abc import Sequence
from functools import cached_property

from ...formats import F32
from ...models.language import BUFFERS, language_parameters, unstacked
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources import Checkpoint, Source
from ...sources.gguf.header import Scalar, Value, padded
from ..model import Layout, Parameter, Role, Stored, TargetOptions
from ..shards import most_shards
from . import container, origins, splits
from .overrides import overridden
from .vocabulary import loadable_name, vocabulary_metadata

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class BareGguf:
    """Tensors alone, with none of a model's metadata."""

    def __init__(self) -> None:
        self.parameters: Sequence[Parameter] = ()
        self.constants: dict[str, tuple[float, ...]] = {}
        self.dropped: dict[str, str] = {}
        self.settings: dict[str, Scalar] = {}
        self.layers = 0

    @cached_property
    def _entries(self) -> list[bytes]:
        return container.encode_metadata({"general.quantized_by": "tensorroll"})

    def padded(self, tensor_bytes: int) -> int:
        return padded(tensor_bytes)

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        return container.lay_out(self._entries, tensors)


class GgufModel(BareGguf):
    def __init__(self, checkpoint: Checkpoint, source: Source, options: TargetOptions) -> None:
        self._checkpoint, self._source, self._options = checkpoint, source, options
        found = language_parameters(checkpoint, "GGUF")
        self._architecture, self.layers = found.architecture, found.architecture.layers
        self.parameters, self.constants, self.settings = found.parameters, found.constants, found.settings
        used = {parameter.source.name for parameter in self.parameters}
        unused = [name for name in unstacked(checkpoint) if name not in used]
        self.dropped = {name: self._why_dropped(name) for name in unused} | checkpoint.scales
        if vision := list(filter(_VISION.match, unused)):
            warn(f"only the text model is written; dropped, as parts of the vision model: {some(vision)}")
        if unknown := [name for name in unused if not (BUFFERS.match(name) or _VISION.match(name))]:
            warn(f"dropped, because llama.cpp's {self._architecture.name} has no place for them: {some(unknown)}")

    def _why_dropped(self, name: str) -> str:
        if BUFFERS.match(name):
            return "a buffer that llama.cpp computes for itself"
        if _VISION.match(name):
            return "part of the vision model, which llama.cpp reads from a separate mmproj file"
        return f"llama.cpp's {self._architecture.name} has no place for it"

    @cached_property
    def _entries(self) -> list[bytes]:
        if cause := self._architecture.refusal():
            remedy = "write compressed-tensors or a roll container instead"
            raise InputError(f"{self._checkpoint.folder / 'config.json'}: {cause}; {remedy}")
        name = self._architecture.name
        rows = next(parameter.shape[0] for parameter in self.parameters if parameter.role == Role.EMBEDDING)
        vocabulary = vocabulary_metadata(self._checkpoint, rows, self._options.pre_tokenizer)
        general: dict[str, Value | None] = {
            "general.architecture": name,
            "general.type": "model",
            "general.name": loadable_name(self._source.name, vocabulary),
            "general.license": self._source.license,
            "general.quantized_by": "tensorroll",
            "general.quantization_version": 2,
            "tensorroll.source_revision": self._source.revision,
            origins.KEY: origins.describe(self.parameters),
            f"{name}.vocab_size": rows,
        }
        metadata = (
            {key: value for key, value in general.items() if value}
            | {f"{name}.{key}": value for key, value in self._architecture.metadata().items()}
            | vocabulary
        )
        return container.encode_metadata(overridden(metadata, dict(self._options.metadata or ())))

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        return splits.lay_out(self._entries, tensors, self._options.split_bytes)

    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        """The headers and the constants. Exact, unless it may be split, as a header does not depend on the formats."""
        constants = [Stored(name, F32, (len(values),)) for name, values in self.constants.items()]
        tensors = [Stored(parameter.name, F32, parameter.shape, slices=parameter.slices) for parameter in parameters]
        whole, split = container.lay_out(self._entries, [*tensors, *constants]), self._options.split_bytes
        fixed = len(whole.header) + sum(self.padded(F32.bytes_of(one.shape)) for one in constants)
        parts = (
            most_shards(limit or whole.bytes, split, len({one.name for one in (*tensors, *constants)})) if split else 0
        )
        return fixed + parts * splits.PART_BYTES
