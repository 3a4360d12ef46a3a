"""The kinds of artifact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from ..models.language import is_language_model
from ..runtime.errors import InputError, nearest
from ..sources import Checkpoint, Source
from ..sources.gguf.header import ALIGNMENT
from ..sources.safetensors.file import ROLL_CHECKSUMS
from . import compressed_tensors as compressed
from . import roll, safetensors_header
from .compressed_tensors import CompressedModel, weights_file
from .gguf import BareGguf, GgufModel, container
from .model import Model, TargetOptions
from .plain import PlainModel


@dataclass(frozen=True)
class Target:
    suffix: str
    open: Callable[[Checkpoint, Source, TargetOptions], Model]
    seal: Callable[[bytes, Sequence[bytes]], bytes]
    """The header, with the SHA-256 of each tensor and its padding in its slots."""
    alignment: int = 1
    bare: Callable[[], Model] | None = None
    """For tensors that are no model, where `open` needs one."""
    stacks: bool = False
    """Whether EMITs of one name are one tensor, with one checksum."""

    @property
    def folder(self) -> bool:
        return not self.suffix


COMPRESSED = compressed.NAME
TARGETS = {
    "gguf": Target(".gguf", GgufModel, container.seal, ALIGNMENT, BareGguf, stacks=True),
    "roll": Target(".safetensors", roll.RollModel, partial(safetensors_header.seal, ROLL_CHECKSUMS)),
    COMPRESSED: Target("", CompressedModel, partial(safetensors_header.seal, weights_file.CHECKSUMS)),
}
RESTORED = "restored"
_RESTORED = Target(".safetensors", PlainModel, lambda header, digests: header)


def target_named(name: str) -> Target:
    if name not in (*TARGETS, RESTORED):
        raise InputError(f"this release has no target {name!r}; {nearest(name, TARGETS)}")
    return TARGETS.get(name, _RESTORED)


def implied_target(output: Path) -> str | None:
    return next((name for name, target in TARGETS.items() if target.suffix == (output.suffix.lower() or None)), None)


def usual_target(checkpoint: Checkpoint) -> str:
    return "gguf" if is_language_model(checkpoint) else "roll"


def target_for(output: Path, named: str | None) -> str:
    """The named target, which the output's suffix must not contradict, or else the one that the suffix implies."""
    implied = implied_target(output)
    if named is None:
        if implied is None:
            raise InputError(
                f"{output}: end the name in .gguf, or in .safetensors for a roll container; "
                f"for a folder, give --target {COMPRESSED}"
            )
        return implied
    if (named := named.strip().lower().replace("_", "-")) not in TARGETS:
        raise InputError(f"this release has no target {named!r}; {nearest(named, TARGETS)}")
    if implied not in (None, named):
        remedy = "name a folder" if TARGETS[named].folder else f"end it in {TARGETS[named].suffix}"
        raise InputError(f"{output}: the target is {named}, which this name contradicts; {remedy}")
    return named


@lru_cache(maxsize=1)
def open_model(target: str, checkpoint: Checkpoint, source: Source, options: TargetOptions) -> Model:
    """Remembered, because each stage of one `quantize` asks for the same model and its vocabulary is large."""
    return target_named(target).open(checkpoint, source, options)
