"""How large a file may be, in each of the ways that people say it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ..formats import FORMATS, format_name, row_format_named
from ..formats.presets import PRESETS, preset_named
from ..formats.protocol import RowFormat
from ..runtime.errors import InputError
from ..runtime.sizes import NUMBER, parse_size, show_size
from ..targets.artifact import Overhead

KINDS = ("size", "bits", "type", "preset", "fit", "max_kl")
_MOST_CONTEXT = 1 << 31


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Exactly one of these, but for `context`, which goes with `fit`."""

    size: str | int | None = None
    bits: str | float | None = None
    """The file's, for each weight."""
    type: str | None = None
    """One format for every matrix. A name that is only a preset's means `preset`."""
    preset: str | None = None
    """The size that llama-quantize gives the model under this name."""
    fit: str | int | None = None
    """All the memory that llama.cpp may take, at `context` tokens."""
    context: int | None = None
    max_kl: str | float | None = None
    """The smallest file whose KL divergence, as `evaluate` measures it, is under this."""

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise InputError("a budget is exactly one of a size, bits a weight, a type, a preset, a fit and a KL")
        name = (self.type or "").strip().upper()
        if name in PRESETS and name not in FORMATS:
            vars(self).update(type=None, preset=name)
        if self.preset is not None:
            vars(self).update(preset=preset_named(self.preset))
        if self.context is not None and not (self.fit is not None and 0 < self.context < _MOST_CONTEXT):
            raise InputError(f"--context {self.context}: it is for --fit; give both, and a number of tokens above 0")
        _ = self.type is None or format_name(self.type), self.limit(weights=1), self.memory, self.kl

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def label(self) -> str:
        """As it was typed, for `{budget}` in an output's name."""
        return "".join(str(getattr(self, self.kind)).split())

    def __str__(self) -> str:
        flag = f"--{self.kind.replace('_', '-')} {self.label}"
        return f"{flag} --context {self.context}" if self.context else flag

    @property
    def format(self) -> RowFormat | None:
        return None if self.type is None else row_format_named(self.type)

    @property
    def memory(self) -> int | None:
        return None if self.fit is None else parse_size(str(self.fit))

    @property
    def kl(self) -> float | None:
        if self.max_kl is None:
            return None
        text = str(self.max_kl).strip()
        if not (re.fullmatch(rf"(?:{NUMBER})([eE]-\d+)?", text, re.ASCII) and float(text)):
            raise InputError(f"--max-kl {self.max_kl}: write a number above 0, with a point and no comma: 0.02")
        return float(text)

    def limit(self, weights: int) -> int | None:
        """In bytes, where that needs no more than the number of weights."""
        if self.bits is None:
            return None if self.size is None else parse_size(str(self.size))
        if not re.fullmatch(NUMBER, str(self.bits).strip(), re.ASCII):
            raise InputError(f"--bits {self.bits}: write a positive number, with a point and no comma: 4.5")
        return math.floor(Fraction(str(self.bits).strip()) * weights / 8)

    def check_room(self, least: int, weights: int) -> None:
        limit = self.limit(weights)
        if limit is not None and limit < least:
            raise self.refusal(least, weights)

    def refusal(self, least: int, weights: int, cause: str = "") -> "TooSmallError":
        bits = math.ceil(800 * least / weights) / 100
        return TooSmallError(
            f"{self} is {self.limit(weights):,} bytes, but the smallest possible file is {least:,} bytes "
            f"({show_size(least)}){cause}; give at least --size {least} or --bits {bits}"
        )


class TooSmallError(InputError):
    """No file fits the budget."""


@dataclass(frozen=True, kw_only=True)
class SizedBudget(Budget):
    """A budget, with the bytes that it comes to for one model."""

    bytes: int
    overhead: Overhead | None = None

    @classmethod
    def of(cls, budget: Budget, size: int, overhead: Overhead | None = None) -> "SizedBudget":
        return cls(**vars(budget), bytes=size, overhead=overhead)

    def limit(self, weights: int) -> int:
        return self.bytes

    def refusal(self, least: int, weights: int, cause: str = "") -> TooSmallError:
        beside = self.overhead
        if not beside:
            return super().refusal(least, weights, cause)
        return TooSmallError(
            f"{self}: at {beside.context:,} tokens the cache takes {show_size(beside.cache)} and the compute buffers "
            f"{show_size(beside.compute)}, and the smallest possible file is {show_size(least)}{cause}; "
            f"give at least --fit {-(-(least + beside.bytes) // 10**6)}MB, or a shorter --context"
        )


def output_paths(pattern: str | Path, budgets: Sequence[Budget]) -> list[Path]:
    if not budgets:
        raise InputError(
            "no budget; give --size 90MB, --bits 4.5, --type Q4_K, --preset Q4_K_M, --fit 8GB or --max-kl 0.02"
        )
    paths = [Path(str(pattern).replace("{budget}", budget.label)) for budget in budgets]
    if len(set(paths)) < len(paths):
        raise InputError(f"{pattern}: each budget needs its own output; put {{budget}} in the name, and repeat none")
    return paths
