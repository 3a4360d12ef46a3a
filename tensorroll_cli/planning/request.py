"""What is asked of the planner."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ..runtime.errors import InputError
from ..runtime.limits import AXES, MOST_DEPTH, MOST_RANK
from ..runtime.patterns import check_pattern, matches
from ..runtime.sizes import parse_size
from ..targets import target_named
from ..targets.target import TargetOptions
from .budget import Budget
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
class PlanOptions:
    target: str | None = None
    formats: Sequence[str] = ()
    """The formats to choose among; all of them if empty."""
    set: Sequence[str] = ()
    """`REGEX=FORMAT`, searched for in source tensor names or, if none has it, the target's; the last match wins."""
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
    """`auto` widens feed-forward layers where that pays, and is the default but for a type; `off` never does."""
    axis: int | None = None
    """This and the rest are for the roll container."""
    depth: int | None = None
    rank: int | None = None
    quantum_policy: str | None = None
    shots: int | None = None
    seed: int | None = None
    lora: str | Path | None = None
    """An adapter to merge into the model: a folder or a Hub id."""
    carry: str | None = None
    """`auto`, the default, puts the config and the tokenizer into a container; `off` spends their bytes on weights."""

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
        if self.carry not in (None, "auto", "off"):
            raise InputError(f"--carry {self.carry}: choose from auto and off")
        if self.shots and self.quantum_policy == "off":
            raise InputError(
                "--shots reads the circuit out, which --quantum-policy off rules out; leave one of them out"
            )

    def for_target(self, target: str) -> TargetOptions:
        """Refuses the flags that mean nothing there."""
        kind = target_named(target)
        roll = {"axis": self.axis, "depth": self.depth or None, "rank": self.rank, "shots": self.shots}
        roll["quantum-policy"] = 1 if self.quantum_policy == "force" else None
        roll["carry"] = 1 if self.carry == "off" else None
        if not kind.holds_trees and (flags := [f"--{name}" for name, value in roll.items() if value is not None]):
            raise InputError(
                f"a {kind.noun} is no roll container, so it has no use for {', '.join(flags)}; give --target roll"
            )
        split_bytes = None if self.split_size is None else parse_size(str(self.split_size))
        if split_bytes is not None and split_bytes < _LEAST_SPLIT_BYTES:
            raise InputError(f"--split-size {self.split_size}: give a unit, as in 2GB")
        metadata = tuple(dict(map(_key_and_value, self.metadata)).items()) or None
        asked = TargetOptions(pre_tokenizer=self.pre_tokenizer, metadata=metadata, split_bytes=split_bytes)
        return kind.accepted(asked)

    def deciding_flags(self, budgets: Sequence[Budget]) -> dict[str, str]:
        """Those that decide what is measured."""
        flags = {
            f"--{name.replace('_', '-')}": str(value)
            for name, value in vars(self).items()
            if value not in (None, (), []) and name not in ("metadata", "split_size")
        }
        return flags | {"the budget": " ".join(map(str, budgets))}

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


def parse_setting(text: str, named: Callable[[str], Named]) -> tuple[str, Named]:
    pattern, _, name = text.rpartition("=")
    if not pattern.strip():
        raise InputError(f"--set {text!r}: write REGEX=FORMAT, for example 'down_proj=Q6_K'")
    check_pattern(pattern.strip(), f"--set {text!r}")
    return pattern.strip(), named(name)


class Setting(NamedTuple, Generic[Named]):
    pattern: str
    format: Named
    tensors: set[str]


def settings_among(
    texts: Sequence[str], named: Callable[[str], Named], *spellings: Mapping[str, Sequence[str]]
) -> list[Setting[Named]]:
    """Those of --set, the last first. A spelling gives each tensor's names; the first in which any matches counts."""
    settings = [Setting(*parse_setting(text, named), set()) for text in reversed(texts)]
    for spelling in spellings:
        left, names = [one for one in settings if not one.tensors], {name for own in spelling.values() for name in own}
        for one, found in zip(left, matches([one.pattern for one in left], names, "--set"), strict=True):
            one.tensors.update(tensor for tensor, own in spelling.items() if not found.isdisjoint(own))
    return settings
