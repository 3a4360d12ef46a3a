"""The kinds of artifact. Nothing outside this folder asks which one it has."""

from pathlib import Path

from ..models import Model
from ..runtime.errors import InputError, nearest
from ..runtime.observer import without_warnings
from .artifact import Artifact, Files
from .compressed_tensors import CompressedTensorsTarget
from .gguf import GgufTarget
from .mlx import MlxTarget
from .restored import RestoredFolderTarget, RestoredTarget
from .roll import RollTarget
from .target import Target

TARGETS: dict[str, type[Target]] = {
    target.name: target for target in (GgufTarget, RollTarget, CompressedTensorsTarget, MlxTarget)
}
"""An IR that names none goes to the first that can hold it."""
_OF_RESTORE = {target.name: target for target in (RestoredTarget, RestoredFolderTarget)}


def target_named(name: str) -> type[Target]:
    known = TARGETS | _OF_RESTORE
    if name not in known:
        raise InputError(f"this release has no target {name!r}; {nearest(name, TARGETS)}")
    return known[name]


def holds_trees(name: str | None) -> bool:
    """Whether a document for that target, or for none, may hold trees of decisions."""
    target = TARGETS.get(name or "")
    return target.holds_trees if target else name not in _OF_RESTORE


def usual_target(model: Model, trees: bool = False) -> type[Target]:
    return GgufTarget if model.is_language_model and not trees else RollTarget


def preset_bytes(target: Target, preset: str) -> int:
    """A preset is the size of a GGUF file, whatever is to be written."""
    with without_warnings():
        return (target if isinstance(target, GgufTarget) else GgufTarget(target.model)).preset_bytes(preset)


def implied_target(output: Path) -> type[Target] | None:
    return next((target for target in TARGETS.values() if target.suffix == (output.suffix.lower() or None)), None)


def target_for(output: Path, named: str | None) -> type[Target]:
    """The named target, which the output's suffix must not contradict, or else the one that the suffix implies."""
    implied = implied_target(output)
    if named is None:
        if implied is None:
            folders = " or ".join(name for name, kind in TARGETS.items() if not kind.suffix)
            raise InputError(
                f"{output}: end the name in .gguf, or in .safetensors for a roll container; "
                f"for a folder, give --target {folders}"
            )
        return implied
    named = named.strip().lower().replace("_", "-")
    if named not in TARGETS:
        raise InputError(f"this release has no target {named!r}; {nearest(named, TARGETS)}")
    target = TARGETS[named]
    if implied not in (None, target):
        remedy = f"end it in {target.suffix}" if target.suffix else "name a folder"
        raise InputError(f"{output}: the target is {named}, which this name contradicts; {remedy}")
    return target


def find_artifact(path: Path) -> Artifact | None:
    """Any part stands for the whole. Where several targets would read it, the one that wrote it does."""
    readings = []
    for target in TARGETS.values():
        if files := target.reader.find(path):
            readings.append(target.reader(target, files))
    return max(readings, key=lambda artifact: (bool(artifact.ours), artifact.recognised), default=None)


def open_artifact(path: Path, whole: bool = True) -> Artifact:
    artifact = find_artifact(path) or RestoredTarget.reader(RestoredTarget, Files(path, path, [path]))
    if not any(file.is_file() for file in artifact.files):
        cause = "no weights in this folder" if path.is_dir() else "not a file"
        raise InputError(f"{path}: {cause}; give an artifact that `quantize` or `run` wrote")
    if whole:
        artifact.check_whole()
    return artifact
