"""A causal language model as llama.cpp loads it."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import combinations
from typing import Self

from ...formats import BY_BITS, F32, FORMATS, row_format_named
from ...formats.block import BlockFormat, TernaryFormat, is_ternary
from ...formats.protocol import RowFormat
from ...models import Model
from ...models.architectures import architecture_named
from ...models.converted import ConvertedModel
from ...models.language import LanguageModel
from ...models.padding import padded, padding_note, rounded_widths
from ...models.parameters import EMBEDDING, LAYER_EMBEDDING, Parameter
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...runtime.sizes import rounded
from ...sources.gguf.checkpoint import GgufCheckpoint
from ...sources.gguf.header import ALIGNMENT
from ...sources.location import Source
from ...sources.tensor import DTYPE_BITS
from ..artifact import Overhead
from ..layout import Layout, Place, Stored
from ..shards import most_shards
from ..stacks import place_in_stack
from ..substitutes import block_format_for_bits
from ..target import FlatTarget, Publishing, TargetOptions
from ..unused import dropped_for
from . import container, labels, memory, metadata, sizes, splits
from .outline import Outline, TensorOutline
from .reader import GgufFile

_LONGEST_BLOCK, _TERNARY_ROWS = 256, 4
_POPULAR_PRESETS = ("IQ2_M", "Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_NOT_LOOKED_UP = ("TQ1_0", "TQ2_0", "NVFP4")


def _is_bare(model: Model, source: Source | None) -> bool:
    """Whether there are tensors alone, which get none of a model's metadata."""
    return not (source or model.checkpoint.side_file("config.json") or model.has_standard_names)


def _file_type(options: TargetOptions) -> int | None:
    given = dict(options.metadata or ()).get(labels.KEY)
    return None if given is None else labels.file_type_named(given)


class GgufTarget(FlatTarget):
    name, noun, suffix, reader = "gguf", "GGUF file", ".gguf", GgufFile
    alignment, joins_parts, standard_spelling, pads = ALIGNMENT, True, True, True
    exact: RowFormat | None = F32
    why_exact = "the runtime reads it only as F32"
    publishing = Publishing(
        tuple(("preset", preset) for preset in _POPULAR_PRESETS),
        "GGUF",
        ("gguf", "llama.cpp", "tensorroll"),
        ("llama-cli -m {path} -c {context}", "llama-server -m {path} -c {context} -np 1"),
        usual="Q4_K_M",
    )

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        self._language, self._converted = None, None
        if not model.runs_in_transformers:
            self._converted = model.described_as(ConvertedModel, "written as GGUF")
        elif not _is_bare(model, source):
            self._language = model.language("written as GGUF")
        super().__init__(model, source, options)
        if self._language:
            self._take_from_family(self._language)
        elif self._converted:
            self._take_from_gguf(self._converted.parameters)
        self._ternary = dict[str, bool]()
        if self.options.padded:
            self._pad()

    def _pad(self) -> None:
        if not self._language:
            raise InputError(f"{self.source.model}: only a checkpoint of a known family can be padded")
        self._language = padded(self.model.language("padded"), self.options.padded or {})
        self.parameters = self._language.parameters

    def with_options(self, options: TargetOptions) -> Self:
        """Without warning again of what is dropped."""
        other = copy(self)
        other.options = options
        if options.padded != self.options.padded:
            vars(other).pop("_entries", None)
            other._pad()
        return other

    def padded_variants(self) -> list[Self]:
        widths = rounded_widths(self._language, _LONGEST_BLOCK).items() if self._language else ()
        choices = [dict(choice) for count in range(len(widths)) for choice in combinations(widths, count + 1)]
        return [self.with_options(self.options.model_copy(update={"padded": choice})) for choice in choices]

    @cached_property
    def _outline(self) -> Outline:
        """Without padding, and without a head that only repeats the embedding."""
        tensors = {}
        for parameter in self._counted:
            stack = parameter.expert.of if parameter.expert else 1
            shape = (stack, *parameter.shape) if parameter.expert else parameter.shape
            size = F32.bytes_of(shape) if self.exact and parameter.source.numeric else parameter.source.bytes * stack
            encoded = parameter.role.matrix and parameter.standard_name not in self._spared_bits
            tensors[parameter.standard_name] = TensorOutline(parameter.standard_name, shape, None if encoded else size)
        if self._language:
            family = self.model.language("measured").family
            return Outline(family.architecture, family.settings(), list(tensors.values()))
        keys = self._converted.checkpoint.header.metadata if self._converted else {}
        return Outline.of(keys, list(tensors.values()))

    @cached_property
    def _spared_bits(self) -> dict[str, int]:
        """The matrices of a GGUF source that the planner leaves as wide as they are."""
        if not self._converted:
            return {}
        checkpoint = self._converted.checkpoint
        architecture = architecture_named(str(checkpoint.header.metadata.get("general.architecture")))
        floats = {name: tensor for name, tensor in checkpoint.stored.items() if tensor.numeric}
        return {name: DTYPE_BITS[tensor.dtype] for name, tensor in floats.items() if architecture.spares(name)}

    @property
    def _counted(self) -> list[Parameter]:
        tied = self.model.checkpoint.config.get("tie_word_embeddings")
        return [parameter for parameter in self.parameters if not (parameter.twin and tied)]

    def preset_bytes(self, preset: str) -> int:
        return self.fixed_bytes(self._counted, None) + sizes.preset_bytes(self._outline, preset)

    def overhead(self, context: int | None) -> Overhead:
        return memory.overhead(self._outline, context)

    def labelled(self, name: str | None, data_bytes: int) -> TargetOptions:
        given = dict(self.options.metadata or ())
        if labels.KEY in given:
            return self.options
        name = name or sizes.nearest_preset(self._outline, data_bytes)
        if not name:
            return self.options
        return self.options.model_copy(update={"metadata": (*given.items(), (labels.KEY, name.strip().upper()))})

    @property
    def padding_note(self) -> str | None:
        return padding_note(self.model.language("padded"), self.options.padded) if self.options.padded else None

    def _take_from_gguf(self, parameters: Sequence[Parameter]) -> None:
        self.parameters, self.exact, self.why_exact = parameters, None, "it is no plain matrix of floats"
        narrow = [parameter.source for parameter in parameters if parameter.source.dtype not in DTYPE_BITS]
        types = ", ".join(dict.fromkeys(tensor.dtype for tensor in narrow))
        if not any(parameter.role.matrix for parameter in parameters):
            cause = f"it is already quantized ({types})" if narrow else "it has no matrices"
            raise InputError(f"{self.source.model}: {cause}, so nothing is left to encode; give one in BF16 or Q8_0")
        if narrow:
            warn(f"copied, as they are already quantized ({types}): {some([tensor.name for tensor in narrow])}")

    def _take_from_family(self, language: LanguageModel) -> None:
        self.parameters, self.constants = language.parameters, language.constants
        self.dropped = dropped_for("llama.cpp", language, "reads from a separate mmproj file") | self.dropped

    @classmethod
    def accepted(cls, options: TargetOptions) -> TargetOptions:
        _file_type(options)
        return options

    @classmethod
    def can_hold(cls, model: Model, source: Source | None, tensors: Sequence[Stored]) -> bool:
        whole = not any(container.refusal(tensor) or (tensor.form and model.runs_in_transformers) for tensor in tensors)
        return (model.has_standard_names or _is_bare(model, source)) and whole

    @classmethod
    def plain_format(cls, bits: int, columns: int) -> RowFormat | None:
        return block_format_for_bits(bits, columns) if bits in BY_BITS else None

    @classmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        return container.seal(header, digests)

    @classmethod
    def format_name(cls, text: str) -> str:
        format = row_format_named(text)
        if not isinstance(format, BlockFormat):
            raise InputError(f"GGUF cannot hold {format.name}; write a roll container (.safetensors)")
        return format.name

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        if parameter.role.matrix:
            return self._block_formats
        exact = self.exact or FORMATS.get(parameter.source.dtype, F32)
        return {exact.name: exact}

    @cached_property
    def _block_formats(self) -> dict[str, RowFormat]:
        blocks = sorted(
            (format for format in FORMATS.values() if isinstance(format, BlockFormat)), key=lambda format: format.bits
        )
        return {format.name: format for format in blocks}

    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        columns = parameter.stored_shape[-1]
        format = block_format_for_bits(bits, columns, largest)
        refusal = FORMATS[BY_BITS[bits]].refusal(columns, largest)
        if refusal and parameter.role.matrix:
            warn(f"{parameter.source.name}: {format.name} instead of {bits} bits: {refusal}")
        return format.name

    def objection(self, parameter: Parameter, format: RowFormat) -> str | None:
        if format.name in _NOT_LOOKED_UP and parameter.role in (EMBEDDING, LAYER_EMBEDDING):
            return f"llama.cpp cannot look up rows of {format.name} on CUDA"
        if format.bits < min(self._spared_bits.get(parameter.standard_name, 0), F32.bits):
            return "it is small and steers a whole layer, so it stays in floats, as with llama-quantize"
        if not isinstance(format, TernaryFormat):
            return None
        source = parameter.source
        if source.name not in self._ternary:  # Measuring then has the last word.
            self._ternary[source.name] = is_ternary(source.read(range(min(source.shape[0], _TERNARY_ROWS))))
        return None if self._ternary[source.name] else "its weights are not ternary"

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        if isinstance(format, TernaryFormat):
            return f"llama.cpp has no CUDA kernels for {format.name}, and will run those tensors on the processor"
        return None

    def why_not(self, parameter: Parameter, format: str) -> str:
        return f"{self.why_exact}, not as {format}; say PRESERVE"

    def place(self, parameter: Parameter) -> Place:
        slices = place_in_stack(parameter.expert.number) if parameter.expert else None
        return Place(tensor=parameter.standard_name, slices=slices)

    def together(self, parameter: Parameter) -> str | None:
        return parameter.standard_name if parameter.expert else None

    @cached_property
    def _entries(self) -> list[bytes]:
        if self._language:
            return metadata.language_entries(self._language, self.source, self.options)
        checkpoint = self.model.checkpoint
        if isinstance(checkpoint, GgufCheckpoint):
            return metadata.carried_entries(checkpoint, self.source, self.options)
        return metadata.bare_entries()

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        return splits.lay_out(self._entries, tensors, self.options.split_bytes, _file_type(self.options))

    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        """Exact, unless it may be split, as a header does not depend on the formats."""
        constants = [Stored(name, F32, (len(values),)) for name, values in self.constants.items()]
        tensors = [
            Stored(parameter.standard_name, F32, parameter.shape, slices=self.place(parameter).slices)
            for parameter in parameters
        ]
        whole = container.lay_out(self._entries, [*tensors, *constants])
        split = self.options.split_bytes
        fixed = len(whole.header) + sum(rounded(F32.bytes_of(tensor.shape), ALIGNMENT) for tensor in constants)
        count = len({tensor.name for tensor in (*tensors, *constants)})
        return fixed + (most_shards(limit or whole.bytes, split, count) * splits.PART_BYTES if split else 0)
