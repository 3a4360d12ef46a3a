"""What is asked of the planner."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from ..formats import format_named, row_format_named
from ..formats.protocol import RowFormat
from ..runtime.errors import InputError
from ..runtime.limits import AXES, MOST_DEPTH, MOST_RANK
from ..runtime.sizes import NUMBER, parse_size, show_size
from ..targets import target_named
from ..targets.target import TargetOptions
from .importance import GuideFile, GuideFiles

Named = TypeVar("Named")
_LEAST_SPLIT_BYTES = 1000
_RANGES = {
    "axis": (-AXES.most, AXES.most - 1),
    "depth": (0, MOST_DEPTH),
    "rank": (1, MOST_RANK),
    "shots": (1, 1 << 31),
    "seed": (0, (1 << 63) - 1),
}


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Exactly one of a file size, the file's bits for each weight, and one format for every matrix."""

    size: str | int | None = None
    bits: str | float | None = None
    type: str | None = None

    def __post_init__(self) -> None:
        if [self.size, self.bits, self.type].count(None) != 2:
            raise InputError("a budget is exactly one of a size, bits a weight and a type")
        _ = self.type is None or format_named(self.type), self.limit(weights=1)

    @property
    def label(self) -> str:
        """As it was typed, for `{budget}` in an output's name."""
        return "".join(str(next(part for part in (self.size, self.bits, self.type) if part is not None)).split())

    def __str__(self) -> str:
        return f"--{'size' if self.size is not None else 'bits' if self.bits is not None else 'type'} {self.label}"

    @property
    def format(self) -> RowFormat | None:
        return None if self.type is None else row_format_named(self.type)

    def limit(self, weights: int) -> int | None:
        """In bytes."""
        if self.bits is None:
            return None if self.size is None else parse_size(str(self.size))
        if not re.fullmatch(NUMBER, str(self.bits).strip(), re.ASCII):
            raise InputError(f"--bits {self.bits}: write a positive number, with a point and no comma: 4.5")
        return math.floor(Fraction(str(self.bits).strip()) * weights / 8)

    def check_room(self, least: int, weights: int) -> None:
        if (limit := self.limit(weights)) is not None and limit < least:
            raise self.refusal(least, weights)

    def refusal(self, least: int, weights: int, cause: str = "") -> InputError:
        bits = math.ceil(800 * least / weights) / 100
        return InputError(
            f"{self} is {self.limit(weights):,} bytes, but the smallest possible file is {least:,} bytes "
            f"({show_size(least)}){cause}; give at least --size {least} or --bits {bits}"
        )


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    target: str | None = None
    formats: Sequence[str] = ()
    """The formats to choose among; all of them if empty."""
    set: Sequence[str] = ()
    """`REGEX=FORMAT`, searched for in source tensor names; the last match wins."""
    revision: str | None = None
    pre_tokenizer: str | None = None
    metadata: Sequence[str] = ()
    """`KEY=VALUE`, for the artifact's header."""
    split_size: str | int | None = None
    """The most that one file of weights may take."""
    stats: str | Path | None = None
    """A file from `calibrate`."""
    imatrix: str | Path | None = None
    """A file from llama-imatrix."""
    converter: str | Path | None = None
    """llama.cpp's convert_hf_to_gguf.py, for a family that we lack. By default, $TENSORROLL_CONVERTER."""
    pad: str | None = None
    """`auto` widens feed-forward layers where that pays, and is the default under a size or bits; `off` never does."""
    axis: int | None = None
    """This and the rest are for the roll container."""
    depth: int | None = None
    rank: int | None = None
    quantum_policy: str | None = None
    shots: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.stats and self.imatrix:
            raise InputError("--imatrix adds nothing to statistics; give only one of them")
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"--{name} {value}: give a whole number from {least} to {most}")
        if self.quantum_policy not in (None, "off", "auto", "force"):
            raise InputError(f"--quantum-policy {self.quantum_policy}: choose from off, auto and force")
        if self.pad not in (None, "auto", "off"):
            raise InputError(f"--pad {self.pad}: choose from auto and off")
        if self.shots and self.quantum_policy == "off":
            raise InputError(
                "--shots reads the circuit out, which --quantum-policy off rules out; leave one of them out"
            )

    def for_target(self, target: str) -> TargetOptions:
        """Refuses the flags that mean nothing there."""
        kind = target_named(target)
        roll = {"axis": self.axis, "depth": self.depth or None, "rank": self.rank, "shots": self.shots}
        roll["quantum-policy"] = 1 if self.quantum_policy == "force" else None
        if not kind.holds_trees and (flags := [f"--{name}" for name, value in roll.items() if value is not None]):
            raise InputError(
                f"a {kind.noun} holds one format a tensor, so it has no use for {', '.join(flags)}; give --target roll"
            )
        split_bytes = None if self.split_size is None else parse_size(str(self.split_size))
        if split_bytes is not None and split_bytes < _LEAST_SPLIT_BYTES:
            raise InputError(f"--split-size {self.split_size}: give a unit, as in 2GB")
        metadata = tuple(dict(map(_key_and_value, self.metadata)).items()) or None
        asked = TargetOptions(pre_tokenizer=self.pre_tokenizer, metadata=metadata, split_bytes=split_bytes)
        return kind.accepted(asked)

    def pads(self, budget: Budget) -> bool:
        return self.pad == "auto" or (self.pad is None and budget.type is None)

    @property
    def format_names(self) -> list[str]:
        return [name for text in self.formats for name in text.split(",") if name.strip()]

    @property
    def guide_files(self) -> GuideFiles:
        statistics, imatrix = (GuideFile(path=str(path)) if path else None for path in (self.stats, self.imatrix))
        return GuideFiles(statistics=statistics, imatrix=imatrix)


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[!-~]{1,255}", key := key.strip()):
        raise InputError(f"--metadata {text!r}: write KEY=VALUE with a key in ASCII and no spaces: general.name=Mine")
    if key.startswith("tensorroll."):
        raise InputError(f"--metadata {key}: keys under tensorroll. describe the file itself; choose another")
    if value.encode(errors="replace").decode() != value:
        raise InputError(f"--metadata {key}: its value is not UTF-8")
    return key, value


def parse_setting(text: str, named: Callable[[str], Named]) -> tuple[re.Pattern[str], Named]:
    pattern, _, name = text.rpartition("=")
    if not pattern.strip():
        raise InputError(f"--set {text!r}: write REGEX=FORMAT, for example 'down_proj=Q6_K'")
    try:
        return re.compile(pattern.strip()), named(name)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--set {text!r}: not a regular expression ({error}); for any text write .*") from error


def output_paths(pattern: str | Path, budgets: Sequence[Budget]) -> list[Path]:
    if not budgets:
        raise InputError("no budget; give --size 90MB, --bits 4.5 or --type Q4_K")
    paths = [Path(str(pattern).replace("{budget}", budget.label)) for budget in budgets]
    if len(set(paths)) < len(paths):
        raise InputError(f"{pattern}: each budget needs its own output; put {{budget}} in the name, and repeat none")
    return paths
