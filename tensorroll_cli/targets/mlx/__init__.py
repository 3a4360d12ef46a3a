"""A causal language model as mlx-lm loads it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...formats import format_name
from ...formats.fp4 import FP4_FORMATS
from ...formats.group import AFFINE_NAMES, group_format
from ...formats.protocol import PlanarFormat, RowFormat
from ...models import Model
from ...models.parameters import HEAD, Parameter
from ...runtime.errors import InputError
from ...runtime.observer import warn
from ...sources.location import Source
from .. import origins
from ..folder import FLOATS, FolderTarget
from ..folder.weights_file import Run
from ..layout import Place, Stored
from ..stacks import place_in_stack
from ..target import Candidates, Publishing, TargetOptions
from ..unused import dropped_for
from . import config, modules
from .names import name_of, parameters_of
from .reader import MlxFolder

_MIXED = "MLX computes in F32 where F16 meets BF16"


class MlxTarget(FolderTarget):
    name, noun, reader, framework = "mlx", "folder for MLX", MlxFolder, "mlx"
    publishing = Publishing(
        # The sizes of what MLX's users call 3, 4, 5, 6 and 8 bits.
        tuple(("bits", bits) for bits in ("3.5", "4.5", "5.5", "6.5", "8.5")),
        "MLX",
        ("mlx", "tensorroll"),
        ("mlx_lm.chat --model ./{path}", "mlx_lm.server --model ./{path}"),
    )

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        super().__init__(model, source, options)
        if cause := config.refusal(self.language):
            raise InputError(f"{self.source.model}: mlx-lm cannot run this model, as {cause}; choose another --target")
        family = self.language.family
        if warning := family.mlx_warning():
            warn(warning)
        self._named = partial(name_of, family)
        self.parameters = parameters_of(self.language)
        if not family.mlx_ties:
            self.parameters = [replace(parameter, twin=None) for parameter in self.parameters]
        self.dropped = dropped_for("mlx-lm", self.language, "does not run") | self.dropped

    @classmethod
    def format_name(cls, text: str) -> str:
        name = format_name(text)
        if name not in (*AFFINE_NAMES, *FLOATS):
            raise InputError(
                f"MLX has no format {text!r}; choose from AFFINE2 to AFFINE6 and AFFINE8, each alone or with :32 or "
                ":128, and F16, BF16 and F32"
            )
        return name

    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        if kept := self.kept_as(parameter):
            return {kept.name: kept}
        names = AFFINE_NAMES if parameter.role.matrix else ()
        return {name: group_format(name, parameter.shape[-1], self.scale_dtype) for name in names} | FLOATS

    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        if bits in (16, 32):
            return self.scale_dtype if bits == 16 else "F32"
        if f"AFFINE{bits}" not in AFFINE_NAMES:
            raise InputError(f"MLX has 2, 3, 4, 5, 6, 8, 16 and 32 bits, not {bits}")
        needs_short_groups = parameter.shape and parameter.shape[-1] % 64
        return f"AFFINE{bits}:32" if needs_short_groups else f"AFFINE{bits}"

    def place(self, parameter: Parameter) -> Place:
        return Place(tensor=self._named(parameter), slices=parameter.expert and place_in_stack(parameter.expert.number))

    def kept_as(self, parameter: Parameter) -> RowFormat | None:
        return FP4_FORMATS.get(parameter.source.dtype)

    def together(self, parameter: Parameter) -> str | None:
        return self._named(parameter) if parameter.expert else None

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        if parameter.role.matrix and {format.name, self.dtype} == {"F16", "BF16"}:
            return f"the norms stay {self.dtype}, and {_MIXED}; {self.dtype} matrices would run faster"
        return None

    def candidates(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        def avoided(name: str) -> str | None:
            mixed = name in ("F16", "BF16") and name not in (self.scale_dtype, wanted, *among)
            return refusal(name) or (_MIXED if mixed else None)

        return super().candidates(parameter, avoided, wanted, among)

    def run_of(self, tensor: Stored) -> Run:
        return modules.run_of(tensor)

    def origins(self) -> dict[str, str]:
        return {origins.KEY: origins.describe(self.parameters, self._named)}

    def config(self, tensors: Sequence[Stored]) -> dict[str, Any]:
        stored = {tensor.name for tensor in tensors}
        tied = not any(parameter.role == HEAD and self._named(parameter) in stored for parameter in self.parameters)
        family = self.language.family
        if not tied and family.mlx_head_refusal:
            raise InputError(f"{family.head().name}: {family.mlx_head_refusal}; choose another --target")
        schemes = {
            tensor.name.removesuffix(".weight"): modules.Scheme.of(tensor.format)
            for tensor in tensors
            if isinstance(tensor.format, PlanarFormat)
        }
        settings = config.model_config(self.language, tied)
        for usual, _ in Counter(schemes.values()).most_common(1):
            stated = usual.model_dump() | {
                name: scheme.model_dump() for name, scheme in schemes.items() if scheme != usual
            }
            settings |= {"quantization": stated, "quantization_config": stated}  # The Hub reads the second.
        return settings
