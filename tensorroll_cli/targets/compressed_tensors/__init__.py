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
from .parallel import TensorParallelism
from .reader import SOURCE_DTYPES, TRANSPOSED, CompressedFolder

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
        loaded = [
            parameter if parameter.role.packs else replace(parameter, role=EXACT) for parameter in language.modules
        ]
        wholes = {parameter.within.whole for parameter in language.parameters if parameter.within}
        self._stacks = {
            parameter.source.name
            for parameter in loaded
            if parameter.source.name in wholes and len(parameter.shape) == 3
        }
        """Experts that transformers loads only so, in floats."""
        self._names = Names(language)
        self.dropped = left_out(language) | self.dropped
        others = [tensor for name, tensor in language.unused.items() if name not in self.dropped]
        self.parameters = [*loaded, *(Parameter(tensor.name, "", tensor.shape, source=tensor) for tensor in others)]
        self._parallelism = TensorParallelism(language.family, self.parameters)

    @classmethod
    def format_name(cls, text: str) -> str:
        name = format_name(text)
        return name if name in FLOATS else group_format_name(text)

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        if parameter.role == EMBEDDING:  # transformers loads none that is packed, but casts any float.
            return {"FP8": group_format("FP8", parameter.shape[-1], "none")} | FLOATS
        names = (*NAMES, *FP4_FORMATS) if parameter.role.matrix else ()
        formats = [group_format(name, parameter.shape[-1], self.scale_dtype) for name in names]
        return {format.name: format for format in sorted(formats, key=lambda format: format.bits)} | FLOATS

    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        """The longest groups that its rows allow."""
        if bits not in _BY_BITS:
            raise InputError(f"{self.name} has 2 to 8, 16 and 32 bits, not {bits}")
        formats = self.formats(parameter)
        names = _BY_BITS[bits]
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
        if parameter.expert:
            return "experts"
        return parameter.role.fused and f"{parameter.layer}.{parameter.role.fused}"

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        if not (isinstance(format, PlanarFormat) and format.bare):
            return runtimes.failure(parameter, format) or runtimes.requirement(format, self.dtype)
        stored = show_size(format.bytes_of(parameter.shape))
        loaded = show_size(FORMATS[self.dtype].bytes_of(parameter.shape))
        return (
            f"{parameter.source.name} is FP8 in the file, but runtimes widen it as they load it, from {stored} to "
            f"{loaded}; --set 'embed_tokens=BF16' rules that out"
        )

    def candidates(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        if parameter.role == EMBEDDING:
            return self._of_embedding(parameter, refusal, wanted, among)
        formats = self.formats(parameter)
        asked = [wanted] if wanted else among

        def avoided(name: str) -> str | None:
            format = formats[name]
            cause = (
                refusal(name) or runtimes.failure(parameter, format) or runtimes.why_left_out(format, formats, asked)
            )
            return cause or (None if name in asked else self._parallelism.objection(parameter, format))

        allowed = super().candidates(parameter, avoided, wanted, () if wanted else among)
        if allowed.instead_of:
            allowed = allowed._replace(formats=allowed.formats[:1])
        if not parameter.expert or (asked and all(name in FLOATS for name in asked)):
            return allowed
        packed = [name for name in allowed.formats if name not in FLOATS]
        if not packed:
            raise InputError(
                f"{parameter.source.name}: transformers loads no experts in floats beside quantized modules, and these "
                f"cannot be packed: {avoided('INT8') or allowed.why}; write a .gguf or a roll container"
            )
        return allowed._replace(formats=packed)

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
            self.place(parameter).tensor: parameter.source.dtype
            for parameter in self.parameters
            if parameter.source.dtype != self.dtype or parameter.twin
        }
        metadata = {SOURCE_DTYPES: compact({"": self.dtype} | others)}
        transposed = [self.place(parameter).tensor for parameter in self.parameters if parameter.transposed]
        if transposed:
            metadata[TRANSPOSED] = compact(dict.fromkeys(transposed, True))
        return metadata

    def _report_parallelism(self, stored: Mapping[str, Stored]) -> None:
        places = ((parameter, stored.get(self.place(parameter).tensor)) for parameter in self.parameters)
        text, limited = self._parallelism.statement(
            [(parameter, tensor.format) for parameter, tensor in places if tensor]
        )
        (warn if limited else note)(text)

    def _check_formats_agree(self, stored: Mapping[str, Stored]) -> None:
        formats_by_group = defaultdict(set)
        for parameter in self.parameters:
            group = self.together(parameter)
            name = self.place(parameter).tensor
            if not group or name not in stored:
                continue
            formats_by_group[group].add(stored[name].format.name)
            if len(formats_by_group[group]) > 1:
                rule = "transformers reads experts alike" if parameter.expert else "vLLM fuses it with its neighbours"
                raise InputError(f"{name}: {rule}; give them all one format")

    def config(self, tensors: Sequence[Stored]) -> dict[str, Any]:
        config = self.model.checkpoint.side_file("config.json")
        stored = {tensor.name: tensor for tensor in tensors}
        self._check_formats_agree(stored)
        # A head is left out only where it is the embedding, and a different one must not be tied over.
        tied = not any(
            parameter.role == HEAD and self.place(parameter).tensor in stored for parameter in self.parameters
        )
        schemes = quantization_config(tensors, self.parameters, self._names)
        self._report_parallelism(stored)
        config = config | dict(self.language.family.implied)
        config |= {"tie_word_embeddings": tied, "quantization_config": schemes}
        if not config["quantization_config"]["config_groups"] and any(
            parameter.expert for parameter in self.parameters
        ):
            del config["quantization_config"]  # transformers would look for the experts' scheme in it.
        nested = config.get("text_config")
        if isinstance(nested, dict):
            nested = {key: value for key, value in nested.items() if key != "quantization_config"}
            config["text_config"] = nested | {"tie_word_embeddings": tied}
        return config
