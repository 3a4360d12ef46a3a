"""A causal language model in compressed-tensors, the folder that vLLM and transformers load."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ...formats import FORMATS
from ...formats.group import NAMES, ScaleDtype, group_format
from ...formats.protocol import RowFormat
from ...models.language import BUFFERS, language_parameters, unstacked
from ...runtime.documents import is_present, read_bytes
from ...runtime.errors import InputError
from ...sources import Checkpoint, Source
from ...sources.hub import COMPANION_FILES
from ...sources.safetensors.shards import INDEX, SINGLE
from ..model import Layout, Parameter, Role, Stored, TargetOptions
from ..safetensors_header import compact
from ..shards import Shard, divide, joined, most_shards
from . import weights_file
from .config import quantization_config

NAME = "compressed-tensors"
_FUSED = {Role.QUERY: "qkv", Role.KEY: "qkv", Role.VALUE: "qkv", Role.GATE: "gate_up", Role.UP: "gate_up"}
"""vLLM makes one matrix of each set, and demands one scheme for it."""


class CompressedModel:
    def __init__(self, checkpoint: Checkpoint, source: Source, options: TargetOptions) -> None:
        self._checkpoint, self._source, self._options = checkpoint, source, options
        found = language_parameters(checkpoint, NAME)
        if any(parameter.transposed for parameter in found.parameters):
            raise InputError(
                f"{source.model}: {NAME} quantizes Linear modules, and {found.architecture.name} has Conv1D "
                "instead; write a .gguf or a roll container"
            )
        self.layers, self.settings = found.architecture.layers, found.settings
        self.constants: dict[str, tuple[float, ...]] = {}
        known = {parameter.source.name: self._parameter(parameter) for parameter in found.parameters}
        self.dropped = {name: "a buffer that the model computes" for name in checkpoint.tensors if BUFFERS.match(name)}
        self.dropped |= checkpoint.scales
        others = [one for name, one in unstacked(checkpoint).items() if name not in known and name not in self.dropped]
        self.parameters: Sequence[Parameter] = [
            *known.values(),
            *(Parameter(one.name, one, Role.EXACT) for one in others),
        ]
        halves = all(parameter.source.dtype == "F16" for parameter in known.values() if parameter.role != Role.EXACT)
        self._dtype = Counter(one.source.dtype for one in known.values() if one.role != Role.EXACT).most_common(1)[0][0]
        self.scale_dtype: ScaleDtype = "F16" if halves else "BF16"

    @staticmethod
    def _parameter(parameter: Parameter) -> Parameter:
        """vLLM wants one scheme for a layer's experts, and transformers decodes those of all layers by one."""
        fused = f"{parameter.layer}.{_FUSED[parameter.role]}" if parameter.role in _FUSED else None
        return replace(
            parameter, name=parameter.source.name, order=(), added=0, together="experts" if parameter.expert else fused
        )

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        """Narrowest first, whether its rows allow them or not."""
        floats = {name: FORMATS[name] for name in ("F16", "BF16", "F32")}
        if parameter.role == Role.EMBEDDING:  # transformers loads none that is packed, but casts any float.
            return {"FP8": group_format("FP8", parameter.shape[-1], "none")} | floats
        names = () if parameter.role == Role.EXACT else NAMES
        return {name: group_format(name, parameter.shape[-1], self.scale_dtype) for name in names} | floats

    def padded(self, tensor_bytes: int) -> int:
        return tensor_bytes

    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        most = limit or sum(2 * parameter.source.bytes for parameter in parameters)
        shards = most_shards(most, self._options.split_bytes, len(parameters))
        entries = (weights_file.entry_bytes(one.name, one.shape, one.role != Role.EXACT, most) for one in parameters)
        return shards * self._empty_bytes + sum(entries)

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        paths = [self._checkpoint.folder / name for name in COMPANION_FILES]
        return {path.name: read_bytes(path) for path in paths if is_present(path)}

    @cached_property
    def _empty_bytes(self) -> int:
        companions = dict.fromkeys([*self._companions, "config.json", INDEX], b"")
        return weights_file.lay_out([], self._metadata, companions).bytes + 8  # The header is padded.

    @cached_property
    def _metadata(self) -> dict[str, str]:
        source = self._source
        facts = {"name": source.name, "revision": source.revision, "license": source.license}
        ours = {f"tensorroll.source_{key}": value for key, value in facts.items() if value}
        others = {one.name: one.source.dtype for one in self.parameters if one.source.dtype != self._dtype or one.twin}
        ours[weights_file.SOURCE_DTYPES] = compact({"": self._dtype} | others)
        if "format" in (given := dict(self._options.metadata or ())):
            raise InputError("--metadata format: transformers reads this key, so it cannot be set")
        return {"format": "pt"} | ours | given

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        most = sum(map(weights_file.data_bytes, tensors))

        def adds(one: Stored) -> int:
            return weights_file.data_bytes(one) + weights_file.entry_bytes(one.name, one.shape, True, most)

        parts = divide(tensors, self._options.split_bytes, adds, self._empty_bytes, self._empty_bytes)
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
        config, stored = self._checkpoint.side_file("config.json"), {tensor.name: tensor for tensor in tensors}
        sets = defaultdict(set)
        for parameter in self.parameters:
            if parameter.together and parameter.name in stored:
                sets[parameter.together].add(stored[parameter.name].format.name)
                if len(sets[parameter.together]) > 1:
                    rule = (
                        "transformers reads experts alike" if parameter.expert else "vLLM fuses it with its neighbours"
                    )
                    raise InputError(f"{parameter.name}: {rule}; give them all one format")
        # A head is left out only where it is the embedding, and a different one must not be tied over.
        tied = not any(parameter.role == Role.HEAD and parameter.name in stored for parameter in self.parameters)
        config = config | {
            "tie_word_embeddings": tied,
            "quantization_config": quantization_config(tensors, self.parameters),
        }
        if not (config.get("dtype") or config.get("torch_dtype")):  # A runtime would guess it from the stored ones.
            config["dtype"] = {"F16": "float16", "BF16": "bfloat16"}.get(self._dtype, "float32")
        if not config["quantization_config"]["config_groups"] and any(
            parameter.expert for parameter in self.parameters
        ):
            del config["quantization_config"]  # transformers would look for the experts' scheme in it.
        if isinstance(nested := config.get("text_config"), dict):
            nested.pop("quantization_config", None)
            config["text_config"] = nested | {"tie_word_embeddings": tied}
        return _json({key: value for key, value in config.items() if key != "_name_or_path"})


def _json(data: object) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"
