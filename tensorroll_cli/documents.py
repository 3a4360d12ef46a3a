"""JSON files: read once at the edge, into frozen and typed values."""

import io
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import InputError, nearest
from .files import write_whole

Parsed = TypeVar("Parsed", bound=BaseModel)
LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "it is a Git LFS pointer, not the file itself; run `git lfs pull`"


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return found


def is_present(path: Path) -> bool:
    """A broken link counts, so that reading it is an error and not a silent absence."""
    return os.path.lexists(path)


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        cause = "it is a link to a file that is gone; download it again" if path.is_symlink() else error.strerror
        raise InputError(f"{path}: cannot be read: {cause}") from error
    if data.startswith(LFS_POINTER):
        raise InputError(f"{path}: {LFS_REMEDY}")
    return data


def read_json(path: Path, *, unique_keys: bool = False) -> dict[str, Any]:
    if path.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{path}: that is a model, and a JSON document is needed here; `quantize` takes a checkpoint")
    if not (data := _read_bytes(path)).strip():
        raise InputError(f"{path}: the file is empty; download or write it again")
    try:
        found = json.loads(data, object_pairs_hook=without_repeats if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path}: must hold a JSON object, in braces")
    return found


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(_read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from error


def parse(kind: type[Parsed], data: object, origin: object) -> Parsed:
    """Validates data; an error names the origin and the place in it."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = " > ".join(map(str, first["loc"]))
        rule = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{origin}: {f'at {place}: ' if place else ''}{rule}") from error


class Foreign(BaseModel):
    """Part of a file that another program wrote: unknown keys are its own business."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, protected_namespaces=())


class Document(Foreign):
    """One of our own files, or a part of it: an unknown key is a mistake."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict):
            fields = cls.model_fields
            for key, value in data.items():
                if key not in fields:
                    raise ValueError(f"unknown key {key!r}; {nearest(key, fields)}")
                if key.endswith("_version") and isinstance(value, int) and value > fields[key].default:
                    raise ValueError(f"{key} {value} is newer than this release reads; upgrade tensorroll")
        return data

    @classmethod
    def read(cls, path: str | Path) -> Self:
        return parse(cls, read_json(Path(path), unique_keys=True), path)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def as_bytes(self) -> bytes:
        return json.dumps(self.as_json(), indent=1).encode() + b"\n"

    def write(self, path: str | Path) -> None:
        write_whole(Path(path), self.as_bytes())
