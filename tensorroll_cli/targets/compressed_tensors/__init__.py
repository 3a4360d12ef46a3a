"""A causal language model in compressed-tensors, the folder that vLLM and transformers load."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from ...formats import FORMATS, format_named
from ...formats.group import NAMES, GroupFormat, ScaleDtype, group_format, group_format_name
from ...formats.protocol import RowFormat
from ...models import Model
from ...models.language import BUFFERS
from ...models.parameters import EMBEDDING, EXACT, HEAD, Parameter
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...runtime.sizes import show_size
from ...sources import side_files
from ...sources.location import Source
from ...sources.safetensors.shards import INDEX, SINGLE
from ..layout import Layout, Stored
from ..safetensors_header import compact, seal
from ..shards import Shard, divide, joined, most_shards
from ..target import Candidates, Customs, FlatTarget, TargetOptions
from . import weights_file
from .config import quantization_config
from .folder import Folder

_FLOATS = {name: FORMATS[name] for name in ("F16", "BF16", "F32")}
_BY_BITS = {
    4: ("INT4:128", "INT4:64", "INT4", "INT4:channel"),
    8: ("INT8:128", "INT8:64", "INT8", "INT8:channel"),
    16: ("BF16",),
    32: ("F32",),
}


class CompressedTensorsTarget(FlatTarget):
    name, noun, suffix, reader = "compressed-tensors", "compressed-tensors folder", "", Folder
    customs = Customs(
        (("type", "INT4"), ("type", "INT8")), name, ("compressed-tensors", "tensorroll"), ("vllm serve ./{path}",)
    )

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        language = model.language(f"written as {self.name}")
        super().__init__(model, source, options)
        if unlike := language.family.unlike_linear:
            raise InputError(
                f"{self.source.model}: {self.name} quantizes Linear modules, and {language.family.name} has "
                f"{unlike} instead; write a .gguf or a roll container"
            )
        modules = [one if one.role.packs else replace(one, role=EXACT) for one in language.modules]
        wholes = {one.within.whole for one in language.parameters if one.within}
        if stacks := [one.source.name for one in modules if one.source.name in wholes and len(one.shape) == 3]:
            warn(f"transformers loads this family's experts only as floats, so these stay: {some(stacks)}")
        buffers = filter(BUFFERS.match, language.unused)
        self.dropped = dict.fromkeys(buffers, "a buffer that the model computes") | self.dropped
        others = [one for name, one in language.unused.items() if name not in self.dropped]
        self.parameters = [*modules, *(Parameter(one.name, "", one.shape, source=one) for one in others)]
        dtypes = Counter(one.source.dtype for one in language.parameters if one.role.matrix)
        self._dtype = dtypes.most_common(1)[0][0]
        self._scale_dtype: ScaleDtype = "F16" if list(dtypes) == ["F16"] else "BF16"

    @classmethod
    def accepted(cls, options: TargetOptions) -> TargetOptions:
        if options.pre_tokenizer:
            raise InputError(f"--pre-tokenizer is for GGUF, and {cls.name} keeps the tokenizer's files; leave it out")
        return options

    @classmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        return seal(weights_file.CHECKSUMS, header, digests)

    @classmethod
    def format_name(cls, text: str) -> str:
        return name if (name := format_named(text).name) in _FLOATS else group_format_name(text)

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        if parameter.role == EMBEDDING:  # transformers loads none that is packed, but casts any float.
            return {"FP8": group_format("FP8", parameter.shape[-1], "none")} | _FLOATS
        names = NAMES if parameter.role.matrix else ()
        return {name: group_format(name, parameter.shape[-1], self._scale_dtype) for name in names} | _FLOATS

    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        """The longest groups that its rows allow."""
        if bits not in _BY_BITS:
            raise InputError(f"{self.name} has 4, 8, 16 and 32 bits, not {bits}")
        formats, names = self.formats(parameter), _BY_BITS[bits]
        fitting = (name for name in names if name in formats and not formats[name].refusal(parameter.shape[-1]))
        return next(fitting, names[0]) if parameter.shape else names[0]

    def together(self, parameter: Parameter) -> str | None:
        """vLLM wants one scheme for the matrices that it fuses, and transformers one for the experts of all layers."""
        return "experts" if parameter.expert else parameter.role.fused and f"{parameter.layer}.{parameter.role.fused}"

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        if not (isinstance(format, GroupFormat) and format.bare):
            return None
        return (
            f"{parameter.source.name} is FP8 in the file, but runtimes widen it as they load it, which adds "
            f"{show_size(format.bytes_of(parameter.shape))} or more; --set 'embed_tokens=BF16' rules that out"
        )

    def candidates(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        if parameter.role == EMBEDDING:
            if (wanted not in _FLOATS or refusal(wanted)) if wanted else (among and "FP8" not in among):
                return Candidates([parameter.source.dtype], "it is no Linear module, so it stays as it is")
            return super().candidates(parameter, refusal, wanted, ())

        def avoided(name: str) -> str | None:
            asked = name == wanted or (not wanted and name in among)
            return refusal(name) or ("INT8:channel loses less in its bytes" if name == "FP8" and not asked else None)

        found = super().candidates(parameter, avoided, wanted, () if wanted else among)
        if found.instead_of:
            return found._replace(formats=found.formats[:1])
        packed = [name for name in found.formats if name not in _FLOATS]
        # transformers cannot load experts that are floats.
        return found._replace(formats=packed) if parameter.expert and packed and not among else found

    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        most = limit or sum(2 * one.source.bytes for one in parameters)
        shards = most_shards(most, self.options.split_bytes, len(parameters))
        entries = (weights_file.entry_bytes(one.source.name, one.shape, one.role.matrix, most) for one in parameters)
        return shards * self._empty_bytes + sum(entries)

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        return side_files.companions(self.model.checkpoint.folder, self.model.checkpoint.side_paths())

    @cached_property
    def _empty_bytes(self) -> int:
        companions = dict.fromkeys([*self._companions, "config.json", INDEX], b"")
        return weights_file.lay_out([], self._metadata, companions).bytes + 8  # The header is padded.

    @cached_property
    def _metadata(self) -> dict[str, str]:
        ours = {f"tensorroll.source_{key}": value for key, value in self.source.facts.items()}
        others = {
            one.source.name: one.source.dtype for one in self.parameters if one.source.dtype != self._dtype or one.twin
        }
        ours[weights_file.SOURCE_DTYPES] = compact({"": self._dtype} | others)
        if "format" in (given := dict(self.options.metadata or ())):
            raise InputError("--metadata format: transformers reads this key, so it cannot be set")
        return {"format": "pt"} | ours | given

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        most = sum(map(weights_file.data_bytes, tensors))

        def adds(one: Stored) -> int:
            return weights_file.data_bytes(one) + weights_file.entry_bytes(one.name, one.shape, True, most)

        parts = divide(tensors, self.options.split_bytes, adds, self._empty_bytes, self._empty_bytes)
        named = {f"model-{n + 1:05}-of-{len(parts):05}.safetensors": own for n, own in enumerate(parts)}
        companions = {"config.json": self._config(tensors)} | self._companions
        if len(parts) == 1:
            named = {SINGLE: parts[0]}
        else:
            homes = {
                entry.key: name for name, own in named.items() for one in own for entry in weights_file.entries(one)
            }
            companions[INDEX] = _json({"metadata": {"total_size": most}, "weight_map": homes})
        shards = [Shard(name, weights_file.lay_out(own, self._metadata, companions)) for name, own in named.items()]
        return joined([*shards, *(Shard(name, Layout(data, (), len(data))) for name, data in companions.items())])

    def _config(self, tensors: Sequence[Stored]) -> bytes:
        config, stored = self.model.checkpoint.side_file("config.json"), {tensor.name: tensor for tensor in tensors}
        sets = defaultdict(set)
        for one in self.parameters:
            if (together := self.together(one)) and (name := one.source.name) in stored:
                sets[together].add(stored[name].format.name)
                if len(sets[together]) > 1:
                    rule = "transformers reads experts alike" if one.expert else "vLLM fuses it with its neighbours"
                    raise InputError(f"{name}: {rule}; give them all one format")
        # A head is left out only where it is the embedding, and a different one must not be tied over.
        tied = not any(one.role == HEAD and one.source.name in stored for one in self.parameters)
        schemes = quantization_config(tensors, self.parameters)
        config = config | {"tie_word_embeddings": tied, "quantization_config": schemes}
        if not (config.get("dtype") or config.get("torch_dtype")):  # A runtime would guess it from the stored ones.
            config["dtype"] = {"F16": "float16", "BF16": "bfloat16"}.get(self._dtype, "float32")
        if not config["quantization_config"]["config_groups"] and any(one.expert for one in self.parameters):
            del config["quantization_config"]  # transformers would look for the experts' scheme in it.
        if isinstance(nested := config.get("text_config"), dict):
            nested = {key: value for key, value in nested.items() if key != "quantization_config"}
            config["text_config"] = nested | {"tie_word_embeddings": tied}
        return _json({key: value for key, value in config.items() if key != "_name_or_path"})


def _json(data: object) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"
