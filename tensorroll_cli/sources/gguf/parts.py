"""A GGUF file in several parts, named and numbered as llama.cpp looks for them."""

import re
from dataclasses import replace
from pathlib import Path

from ...runtime.errors import DamagedError, InputError, some
from ..file_type import file_type
from .header import Header, read_header

_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_COMPANION = re.compile(r"(?i)mmproj|^imatrix|imatrix\.gguf$")


def part_path(output: Path, suffix: str) -> Path:
    return output.with_name(re.sub(r"(?i)\.gguf$", "", output.name) + suffix)


def whole_path(path: Path) -> Path:
    """The OUT that a part was written for."""
    return path.with_name(_SUFFIX.sub(".gguf", path.name)) if path.name else path


def named_parts(path: Path) -> list[Path]:
    """From any part, or from the name of the whole. A file that is not split is its only part."""
    if not path.exists() and path.parent.is_dir():
        start = part_path(path, "-00001-of-").name
        firsts = [file for file in path.parent.iterdir() if file.name.startswith(start) and _SUFFIX.search(file.name)]
        path = firsts[0] if len(firsts) == 1 else path
    numbered = _SUFFIX.search(path.name)
    if not path.exists() or not numbered or int(numbered[2]) < 2:
        return [path]
    count = numbered[2]
    return [part_path(whole_path(path), f"-{index + 1:05}-of-{count}.gguf") for index in range(int(count))]


def gguf_files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".gguf" and not path.is_dir())


def model_in(folder: Path) -> Path:
    """The first part of the folder's one model. A projector, an importance matrix or our own output may lie by it."""
    firsts = {whole_path(path): path for path in reversed(gguf_files_in(folder))}
    models = sorted(path for whole, path in firsts.items() if not _COMPANION.search(whole.name))
    originals = [path for path in models if not file_type(path).marks]
    candidates = originals or models or sorted(firsts.values())
    if len(candidates) > 1:
        names = some(path.name for path in candidates)
        raise InputError(f"{folder}: it holds several GGUF models ({names}); give one of those files")
    return candidates[0]


def read_whole(path: Path) -> Header:
    """The first part's keys, with the tensors and the bytes of all parts."""
    headers = [read_header(part) for part in named_parts(path)]
    for index, header in enumerate(headers):
        keys = header.metadata
        if (keys.get("split.no", 0), keys.get("split.count") or 1) != (index, len(headers)):
            raise DamagedError(
                f"{path}: it is split into {keys.get('split.count', 1)} parts, and its names do not say so; "
                "name them in order, like model-00001-of-00002.gguf"
            )
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    return replace(headers[0], tensors=tensors, file_bytes=sum(header.file_bytes for header in headers))
