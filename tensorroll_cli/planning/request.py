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
from ..runtime.text import without_surrogates
from ..statistics.references import StatisticsFiles
from ..targets.target import Target, TargetOptions
from .budget import Budget

Named = TypeVar("Named")
_LEAST_SPLIT_BYTES = 1000
_RANGES = {
    "axis": (-AXES.most, AXES.most - 1),
    "depth": (0, MOST_DEPTH),
    "rank": (1, MOST_RANK),
    "shots": (1, 1 << 31),
    "seed": (0, (1 << 63) - 1),
}


def _check_choice(flag: str, value: str | None, *choices: str) -> None:
    if value not in (None, *choices):
        raise InputError(f"{flag} {value}: choose from {', '.join(choices[:-1])} and {choices[-1]}")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Which weights."""

    revision: str | None = None
    lora: str | Path | None = None
    """An adapter to merge into the model: a folder or a Hub id."""
    converter: str | Path | None = None
    """llama.cpp's convert_hf_to_gguf.py, for a family that we lack. By default, $TENSORROLL_CONVERTER."""


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What kind of artifact, and what it holds beside the weights."""

    target: str | None = None
    pre_tokenizer: str | None = None
    metadata: Sequence[str] = ()
    """`KEY=VALUE`, for the artifact's header."""
    split_size: str | int | None = None
    """The most that one file of weights may take."""
    carry: str | None = None
    """`auto`, the default, puts the config and the tokenizer into a container; `off` spends their bytes on weights."""

    def __post_init__(self) -> None:
        _check_choice("--carry", self.carry, "auto", "off")

    @property
    def target_options(self) -> TargetOptions:
        split_bytes = None if self.split_size is None else parse_size(str(self.split_size))
        if split_bytes is not None and split_bytes < _LEAST_SPLIT_BYTES:
            raise InputError(f"--split-size {self.split_size}: give a unit, as in 2GB")
        metadata = tuple(dict(map(_key_and_value, self.metadata)).items()) or None
        return TargetOptions(pre_tokenizer=self.pre_tokenizer, metadata=metadata, split_bytes=split_bytes)


@dataclass(frozen=True, kw_only=True)
class StatisticsOptions:
    """What says which errors matter."""

    stats: str | Path | None = None
    """A file from `calibrate`."""
    imatrix: str | Path | None = None
    """A file from llama-imatrix."""

    def __post_init__(self) -> None:
        if self.stats and self.imatrix:
            raise InputError("--imatrix adds nothing to statistics; give only one of them")

    @property
    def statistics_files(self) -> StatisticsFiles:
        return StatisticsFiles.at(self.stats, self.imatrix)


@dataclass(frozen=True, kw_only=True)
class FormatOptions:
    """What a planner may choose."""

    formats: Sequence[str] = ()
    """The formats to choose among; all of them if empty."""
    set: Sequence[str] = ()
    """`REGEX=FORMAT`, searched for in source tensor names or, if none has it, the target's; the last match wins."""
    pad: str | None = None
    """`auto` widens feed-forward layers where that pays, and is the default but for a type; `off` never does."""

    def __post_init__(self) -> None:
        _check_choice("--pad", self.pad, "auto", "off")

    @property
    def format_names(self) -> list[str]:
        return [name for text in self.formats for name in text.split(",") if name.strip()]

    def pads(self, budget: Budget) -> bool:
        return self.pad == "auto" or (self.pad is None and budget.type is None)


@dataclass(frozen=True, kw_only=True)
class TreeOptions(FormatOptions):
    """What the roll container's planner may choose besides."""

    axis: int | None = None
    depth: int | None = None
    rank: int | None = None
    quantum_policy: str | None = None
    shots: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"--{name} {value}: give a whole number from {least} to {most}")
        _check_choice("--quantum-policy", self.quantum_policy, "off", "auto", "force")
        if self.shots and self.quantum_policy == "off":
            raise InputError(
                "--shots reads the circuit out, which --quantum-policy off rules out; leave one of them out"
            )


@dataclass(frozen=True, kw_only=True)
class PlanOptions(SourceOptions, StatisticsOptions, TreeOptions, OutputOptions):
    """All of them, as the command line has them. Each part of the program takes only the group that it needs."""

    def __post_init__(self) -> None:
        for group in (StatisticsOptions, TreeOptions, OutputOptions):
            group.__post_init__(self)

    def for_target(self, kind: type[Target]) -> TargetOptions:
        """Refuses the flags that mean nothing there."""
        container_flags = {
            "--axis": self.axis is not None,
            "--depth": bool(self.depth),
            "--rank": self.rank is not None,
            "--shots": self.shots is not None,
            "--quantum-policy": self.quantum_policy == "force",
            "--carry": self.carry == "off",
        }
        kind.check_container_flags([flag for flag, is_given in container_flags.items() if is_given])
        return kind.accepted(self.target_options)

    def deciding_flags(self, budgets: Sequence[Budget]) -> dict[str, str]:
        """Those that decide what is measured."""
        flags = {
            f"--{name.replace('_', '-')}": str(value)
            for name, value in vars(self).items()
            if value not in (None, (), []) and name not in ("metadata", "split_size")
        }
        return flags | {"the budget": " ".join(map(str, budgets))}


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not re.fullmatch(r"[!-~]{1,255}", key):
        raise InputError(f"--metadata {text!r}: write KEY=VALUE with a key in ASCII and no spaces: general.name=Mine")
    if key.startswith("tensorroll."):
        raise InputError(f"--metadata {key}: keys under tensorroll. describe the file itself; choose another")
    if without_surrogates(value) != value:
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
        unmatched = [setting for setting in settings if not setting.tensors]
        every_name = {name for names in spelling.values() for name in names}
        matched_names = matches([setting.pattern for setting in unmatched], every_name, "--set")
        for setting, matched in zip(unmatched, matched_names, strict=True):
            setting.tensors.update(tensor for tensor, names in spelling.items() if not matched.isdisjoint(names))
    return settings
