"""A causal language model in compressed-tensors, the folder that vLLM and transformers load."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...formats import FORMATS, format_name
from ...formats.fp4 import FP4_FORMATS
from ...formats.group import NAMES, group_format, group_format_name
from ...formats.protocol import PlanarFormat, RowFormat
from ...models import Model
from ...models.parameters import EMBEDDING, EXACT, HEAD, Parameter
from ...runtime.errors import InputError
from ...runtime.observer import note, warn
from ...runtime.sizes import show_size
from ...sources.location import Source
from ...sources.tensor import Decoded
from ..folder import FLOATS, FolderTarget
from ..folder.weights_file import Run
from ..layout import Place, Stored
from ..safetensors_header import compact
from ..target import Candidates, Publishing, TargetOptions
from . import modules, runtimes
from .config import quantization_config
from .names import Names, left_out
from .parallel import Splits
from .reader import SOURCE_DTYPES, CompressedFolder

_BY_BITS = {bits: tuple(f"INT{bits}{group}" for group in (":128", ":64", "", ":channel")) for bits in range(2, 9)}
_BY_BITS |= {16: ("BF16",), 32: ("F32",)}


class CompressedTensorsTarget(FolderTarget):
    name, noun, reader, framework = "compressed-tensors", "compressed-tensors folder", CompressedFolder, "pt"
    narrower = "--formats 'INT*' allows 2 to 7 bits too, which fewer runtimes load"
    publishing = Publishing(
        (("type", "INT4"), ("type", "INT8")), name, ("compressed-tensors", "tensorroll"), ("vllm serve ./{path}",)
    )

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        super().__init__(model, source, options)
        language = self.language
        if unlike := language.family.unlike_linear:
            raise InputError(
                f"{self.source.model}: {self.name} quantizes Linear modules, and {language.family.name} has "
                f"{unlike} instead; write a .gguf or a roll container"
            )
        own = [one if one.role.packs else replace(one, role=EXACT) for one in language.modules]
        wholes = {one.within.whole for one in language.parameters if one.within}
        self._stacks = {one.source.name for one in own if one.source.name in wholes and len(one.shape) == 3}
        """Experts that transformers loads only so, in floats."""
        self._names = Names(language)
        self.dropped = left_out(language) | self.dropped
        others = [one for name, one in language.unused.items() if name not in self.dropped]
        self.parameters = [*own, *(Parameter(one.name, "", one.shape, source=one) for one in others)]
        self._splits = Splits(language.family, self.parameters)

    @classmethod
    def format_name(cls, text: str) -> str:
        return name if (name := format_name(text)) in FLOATS else group_format_name(text)

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        if parameter.role == EMBEDDING:  # transformers loads none that is packed, but casts any float.
            return {"FP8": group_format("FP8", parameter.shape[-1], "none")} | FLOATS
        names = (*NAMES, *FP4_FORMATS) if parameter.role.matrix else ()
        formats = [group_format(name, parameter.shape[-1], self.scale_dtype) for name in names]
        return {one.name: one for one in sorted(formats, key=lambda one: one.bits)} | FLOATS

    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        """The longest groups that its rows allow."""
        if bits not in _BY_BITS:
            raise InputError(f"{self.name} has 2 to 8, 16 and 32 bits, not {bits}")
        formats, names = self.formats(parameter), _BY_BITS[bits]
        fitting = (name for name in names if name in formats and not formats[name].refusal(parameter.shape[-1]))
        return next(fitting, names[0]) if parameter.shape else names[0]

    def place(self, parameter: Parameter) -> Place:
        return Place(tensor=self._names.stored(parameter.source.name))

    def kept_as(self, parameter: Parameter) -> RowFormat | None:
        """FP8 is read as F32, which would be twice what a runtime holds."""
        source = parameter.source
        return FORMATS["BF16"] if isinstance(source, Decoded) and source.widens and not parameter.role.matrix else None

    def unquantizable(self, parameter: Parameter) -> str | None:
        if parameter.source.name in self._stacks:
            return "transformers loads this family's experts only as floats, and they are most of its weights"
        return None

    def together(self, parameter: Parameter) -> str | None:
        """vLLM wants one scheme for the matrices that it fuses, and transformers one for the experts of all layers."""
        return "experts" if parameter.expert else parameter.role.fused and f"{parameter.layer}.{parameter.role.fused}"

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        if not (isinstance(format, PlanarFormat) and format.bare):
            return runtimes.failure(parameter, format) or runtimes.requirement(format, self.dtype)
        stored, loaded = (show_size(one.bytes_of(parameter.shape)) for one in (format, FORMATS[self.dtype]))
        return (
            f"{parameter.source.name} is FP8 in the file, but runtimes widen it as they load it, from {stored} to "
            f"{loaded}; --set 'embed_tokens=BF16' rules that out"
        )

    def candidates(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        if parameter.role == EMBEDDING:
            return self._of_embedding(parameter, refusal, wanted, among)
        formats, asked = self.formats(parameter), [wanted] if wanted else among

        def avoided(name: str) -> str | None:
            format = formats[name]
            cause = refusal(name) or runtimes.failure(parameter, format) or runtimes.unasked(format, formats, asked)
            return cause or (None if name in asked else self._splits.objection(parameter, format))

        found = super().candidates(parameter, avoided, wanted, () if wanted else among)
        if found.instead_of:
            found = found._replace(formats=found.formats[:1])
        if not parameter.expert or (asked and all(name in FLOATS for name in asked)):
            return found
        if not (packed := [name for name in found.formats if name not in FLOATS]):
            raise InputError(
                f"{parameter.source.name}: transformers loads no experts in floats beside quantized modules, and these "
                f"cannot be packed: {avoided('INT8') or found.why}; write a .gguf or a roll container"
            )
        return found._replace(formats=packed)

    def _of_embedding(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        """FP8 saves no memory here, so it is offered only where --formats names it."""
        dtype = parameter.source.dtype
        if wanted in FLOATS and not refusal(wanted):
            return super().candidates(parameter, refusal, wanted, ())
        if "FP8" in among and not wanted:
            return super().candidates(parameter, refusal, None, ())
        if wanted or dtype != "F32":
            return Candidates([dtype], "it is no Linear module, so it stays as it is")
        return Candidates(["BF16", dtype])

    def run_of(self, tensor: Stored) -> Run:
        return modules.run_of(tensor)

    def origins(self) -> dict[str, str]:
        others = {
            self.place(one).tensor: one.source.dtype
            for one in self.parameters
            if one.source.dtype != self.dtype or one.twin
        }
        return {SOURCE_DTYPES: compact({"": self.dtype} | others)}

    def _state_splits(self, stored: Mapping[str, Stored]) -> None:
        places = ((one, stored.get(self.place(one).tensor)) for one in self.parameters)
        text, limited = self._splits.statement([(one, tensor.format) for one, tensor in places if tensor])
        (warn if limited else note)(text)

    def config(self, tensors: Sequence[Stored]) -> dict[str, Any]:
        config, stored = self.model.checkpoint.side_file("config.json"), {tensor.name: tensor for tensor in tensors}
        sets = defaultdict(set)
        for one in self.parameters:
            if (together := self.together(one)) and (name := self.place(one).tensor) in stored:
                sets[together].add(stored[name].format.name)
                if len(sets[together]) > 1:
                    rule = "transformers reads experts alike" if one.expert else "vLLM fuses it with its neighbours"
                    raise InputError(f"{name}: {rule}; give them all one format")
        # A head is left out only where it is the embedding, and a different one must not be tied over.
        tied = not any(one.role == HEAD and self.place(one).tensor in stored for one in self.parameters)
        schemes = quantization_config(tensors, self.parameters, self._names)
        self._state_splits(stored)
        config = config | dict(self.language.family.implied)
        config |= {"tie_word_embeddings": tied, "quantization_config": schemes}
        if not config["quantization_config"]["config_groups"] and any(one.expert for one in self.parameters):
            del config["quantization_config"]  # transformers would look for the experts' scheme in it.
        if isinstance(nested := config.get("text_config"), dict):
            nested = {key: value for key, value in nested.items() if key != "quantization_config"}
            config["text_config"] = nested | {"tie_word_embeddings": tied}
        return config
