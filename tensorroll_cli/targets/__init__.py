"""The kinds of artifact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..checkpoint import Checkpoint, Source
from ..errors import InputError, nearest
from .gguf import BareGguf, GgufModel
from .gguf.container import seal
from .model import Model, TargetOptions


@dataclass(frozen=True)
class Target:
    suffix: str
    decisions: tuple[str, ...]
    open: Callable[[Checkpoint, Source, TargetOptions], Model]
    bare: Callable[[], Model]
    """For tensors that are no model."""
    seal: Callable[[bytes, Sequence[bytes]], bytes]
    """The header, with the SHA-256 of each tensor and its padding in its slots."""


TARGETS = {"gguf": Target(".gguf", ("PRESERVE", "QUANTIZE", "MERGED"), GgufModel, BareGguf, seal)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"this release has no target {name!r}; {nearest(name, TARGETS)}")
    return TARGETS[name]


def target_for(output: Path, named: str | None) -> str:
    """The named target, which the output's suffix must not contradict, or else the one that the suffix implies."""
    implied = {".gguf": "gguf", ".safetensors": "roll"}.get(output.suffix.lower())
    if named is None:
        if implied not in TARGETS:
            raise InputError(f"{output}: this release writes GGUF; end the name in .gguf, or give --target gguf")
        return implied
    suffix = target_named(named).suffix
    if implied not in (None, named):
        raise InputError(f"{output}: the target is {named}, which this name contradicts; end it in {suffix}")
    return named


@lru_cache(maxsize=1)
def open_model(target: str, checkpoint: Checkpoint, source: Source, options: TargetOptions) -> Model:
    """Remembered, because each stage of one `quantize` asks for the same model and its vocabulary is large."""
    return target_named(target).open(checkpoint, source, options)


def open_bare(target: str) -> Model:
    return target_named(target).bare()
