"""Which files of a folder make up the checkpoint."""

from pathlib import Path
from typing import Annotated

from ...runtime import limits
from ...runtime.documents import ExternalDocument, parse, read_json, within
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ..file_type import PICKLE_REMEDY, is_container
from ..tensor import Tensor
from .file import read_tensors

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_MOST_NAME_BYTES = 255


class _Index(ExternalDocument):
    weight_map: Annotated[dict[str, str], within(limits.TENSORS)]


def read_index(path: Path) -> dict[str, str]:
    """Tensor name to file name."""
    weight_map = parse(_Index, read_json(path), path).weight_map
    for shard in set(weight_map.values()):
        if Path(shard).name != shard or shard in ("", "..") or len(shard.encode(errors="replace")) > _MOST_NAME_BYTES:
            raise InputError(f"{path}: the shard {shard!r} is not a file name; shards must lie beside their index")
    return weight_map


def find_tensors(folder: Path, named: Path | None) -> dict[str, Tensor]:
    """A named file stands alone, unless the folder's index lists it as a shard."""
    present = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    present = [path for path in present if not is_container(path)] or present
    for path in [named] if named else present:
        if is_container(path):
            raise InputError(
                f"{path}: it is a roll container, already quantized; give its source, or `restore` it first"
            )
    index: dict[str, str] = {}
    if (folder / INDEX).exists():
        try:
            index = read_index(folder / INDEX)
        except InputError as error:
            warn(f"{error}; going on without the index")
    if named and named.name not in index.values():
        return _each_once([named])

    if index:
        tensors = _by_index(folder, index, present)
    elif present:
        tensors = _each_once([folder / SINGLE] if folder / SINGLE in present else present)
    else:
        pickles = [path.name for path in sorted(folder.iterdir()) if path.suffix in (".bin", ".pt", ".pth", ".ckpt")]
        remedy = f"it has {some(pickles)}, but {PICKLE_REMEDY}" if pickles else "give the folder that has the weights"
        raise InputError(f"{folder}: no .safetensors file here; {remedy}")
    used = {tensor.path for tensor in tensors.values()}
    if ignored := [path.name for path in present if path not in used]:
        warn(f"{folder}: ignored, as no part of the checkpoint: {', '.join(ignored)}")
    return tensors


def _by_index(folder: Path, index: dict[str, str], present: list[Path]) -> dict[str, Tensor]:
    shards = sorted(set(index.values()))
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        problem = f"{folder / INDEX} names {some(missing)}, which is missing"
        try:
            tensors = _each_once(present)
        except InputError:
            tensors = {}
        if not tensors.keys() >= index.keys():
            raise InputError(f"{problem}; download it into that folder")
        warn(f"{problem}; going on, because the files that are there hold each of its tensors once")
        return tensors

    held = {(shard, tensor.name): tensor for shard in shards for tensor in read_tensors(folder / shard)}
    for name, shard in index.items():
        if (shard, name) not in held:
            raise InputError(f"{folder / shard}: it lacks {name}, which the index puts there; download both again")
    if unlisted := sorted({name for _, name in held} - index.keys()):
        warn(f"{folder / INDEX}: ignored, as the index does not list them: {some(unlisted)}")
    return {name: held[index[name], name] for name in sorted(index)}


def _each_once(paths: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for tensor in read_tensors(path):
            first = tensors.setdefault(tensor.name, tensor)
            if first is not tensor:
                raise InputError(
                    f"{tensor.name} is in both {first.path} and {path.name}, and no index says which counts; "
                    f"restore {INDEX}, or move the extra file away"
                )
        limits.TENSORS.check(path.parent, len(tensors))
    return dict(sorted(tensors.items()))
