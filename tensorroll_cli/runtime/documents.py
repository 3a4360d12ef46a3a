"""JSON files: read once at the edge, into frozen and typed values."""

import gc
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Sized
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from . import limits
from .claims import Claim, Seal, check_file_output
from .errors import InputError, nearest
from .files import write_whole

Parsed = TypeVar("Parsed", bound=BaseModel)
Setting = TypeVar("Setting")
SEAL_KEY = "checksum"
JSON_SEAL = Seal(f',\n "{SEAL_KEY}": "%s"\n}}\n'.encode())
LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "it is a Git LFS pointer, not the file itself; run `git lfs pull`"


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    by_key = dict(pairs)
    if len(by_key) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return by_key


def load_json(text: str | bytes, origin: object, *, unique_keys: bool = False) -> Any:
    """Raises ValueError for what is not JSON, so that the caller can name its own remedy."""
    try:
        value = json.loads(text, object_pairs_hook=without_repeats if unique_keys else None)
    except RecursionError:
        raise limits.NESTING.refusal(origin) from None
    # One level at a time: the referents of lists and dicts are their items, and a loop in Python is far slower.
    level = [value]
    for _ in range(limits.NESTING.most):
        level = gc.get_referents(*level)
        if not level:
            break
    if any(isinstance(item, dict | list) for item in level):
        raise limits.NESTING.refusal(origin)
    return value


def is_present(path: Path) -> bool:
    """A broken link counts, so that reading it is an error and not a silent absence."""
    return os.path.lexists(path)


def read_bytes(path: Path, limit: limits.Limit | None = None) -> bytes:
    try:
        if limit:
            limit.check(path, path.stat().st_size)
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
    data = read_bytes(path, limits.DOCUMENT_BYTES)
    if not data.strip():
        raise InputError(f"{path}: the file is empty; download or write it again")
    try:
        value = load_json(data, path, unique_keys=unique_keys)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: must hold a JSON object, in braces")
    return value


def read_document(path: Path) -> dict[str, Any]:
    """A document that we wrote, or one written by hand. The checksum that only ours have is left out."""
    data = read_json(path, unique_keys=True)
    if isinstance(data.get(SEAL_KEY), str):
        del data[SEAL_KEY]
    return data


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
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
    except limits.LimitError as error:
        raise limits.LimitError(f"{origin}: {error}") from error


def within(limit: limits.Limit) -> BeforeValidator:
    """For a field with items: they are counted before any is validated."""

    def counted(items: object) -> object:
        if isinstance(items, Sized):
            limit.check("it", len(items))
        return items

    return BeforeValidator(counted)


def _possible(shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        limits.check_shape("it", shape)
    except limits.LimitError as error:
        raise ValueError(str(error)) from error
    return shape


def within_32_bits(value: Setting) -> Setting:
    """Validates a model's setting, and those in it. Runtimes hold each in a signed integer or a float of 32 bits."""
    if isinstance(value, BaseModel | dict | tuple):
        for key, inner in enumerate(value) if isinstance(value, tuple) else dict(value).items():
            try:
                within_32_bits(inner)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    elif isinstance(value, int) and abs(value) >= 1 << 31:
        raise ValueError(f"it is past {(1 << 31) - 1:,}, the most that runtimes hold; correct it")
    elif isinstance(value, float) and 0 < abs(value) < math.inf and not 1.2e-38 < abs(value) < 3.4e38:
        raise ValueError(f"{value} is outside the range of a 32-bit float, in which runtimes hold it; correct it")
    return value


POSSIBLE_SHAPE = AfterValidator(_possible)
StatedShape = Annotated[tuple[NonNegativeInt, ...], POSSIBLE_SHAPE]
StatedSize = Annotated[int, Field(ge=0, le=limits.MOST_BYTES)]


class ExternalDocument(BaseModel):
    """Part of a file that another program wrote: unknown keys are its own business."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, protected_namespaces=())


@cache
def _unversioned_keys(kind: type[BaseModel]) -> set[str]:
    return {key for key in kind.model_fields if not key.endswith("_version")}


class Document(ExternalDocument):
    """One of our own files, or a part of it: an unknown key is a mistake."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict) and not data.keys() <= _unversioned_keys(cls):
            fields = cls.model_fields
            for key, value in data.items():
                if key not in fields:
                    raise ValueError(f"unknown key {key!r}; {nearest(key, fields)}")
                if key.endswith("_version") and isinstance(value, int) and value > fields[key].default:
                    raise ValueError(f"{key} {value} is newer than this release reads; upgrade tensorroll")
        return data

    @classmethod
    def read(cls, path: str | Path) -> Self:
        return parse(cls, read_document(Path(path)), path)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def as_bytes(self) -> bytes:
        try:
            return self.model_dump_json(indent=1, exclude_none=True, ensure_ascii=True).encode() + b"\n"
        except ValueError:  # Half a surrogate pair, as in a file name that is not UTF-8.
            return self.as_fixed_bytes()

    def as_fixed_bytes(self) -> bytes:
        """Slower than `as_bytes`, but the same in every release. For a document that others hold a digest of."""
        return json.dumps(self.as_json(), indent=1).encode() + b"\n"

    def write(self, path: str | Path) -> None:
        write_whole(Path(path), self.as_bytes())


class OutputDocument(Document):
    """A document that users name as an output, and may edit. Its last key is a checksum, which shows an edit."""

    def as_sealed_bytes(self) -> bytes:
        return JSON_SEAL.closed(self.as_bytes().removesuffix(b"\n}\n"))

    def write(self, path: str | Path, force: bool = False) -> None:
        """Without `force`, it refuses to replace a file that we did not write, or that has been edited."""
        Claim(JSON_SEAL.is_intact, force).check([Path(path)])
        write_whole(Path(path), self.as_sealed_bytes())


def check_document_output(path: Path, inputs: Iterable[Path], force: bool) -> None:
    """Refuses a path that an `OutputDocument` may not be written to. Call it before the work."""
    if path.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{path}: this command writes JSON, not a model; end the name in .json, or use `quantize`")
    check_file_output(path, inputs)
    Claim(JSON_SEAL.is_intact, force).check([path])
