"""Finding, checking and reading safetensors checkpoints, with their config and tokenizer files."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..documents import is_present, read_json
from ..errors import InputError, nearest
from .location import Location, Source, locate
from .safetensors_file import Tensor, read_metadata
from .shards import find_tensors

__all__ = ["Checkpoint", "NoCheckpoint", "Source", "Tensor"]


class Checkpoint:
    """Weights are fetched and opened on first use, so that a bad config costs no download."""

    def __init__(self, model: str | Path, revision: str | None = None) -> None:
        self.location: Location = locate(str(model), revision)
        self.source = self.location.source
        self.folder = self.location.folder

    def side_file(self, name: str) -> dict[str, Any]:
        """A JSON file beside the weights; empty where there is none."""
        path = self.folder / name
        return read_json(path) if is_present(path) else {}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return find_tensors(self.folder, self.location.fetch_weights())

    @cached_property
    def metadata(self) -> dict[str, str]:
        """Of its files; the first has the last word."""
        paths = sorted({tensor.path for tensor in self.tensors.values()}, reverse=True)
        found = [keys for keys in map(read_metadata, paths) if isinstance(keys, dict)]
        return {key: str(text) for keys in found for key, text in keys.items() if not key.startswith("tensorroll.")}

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            from .config import full_config

            full_config(self)  # That it is an adapter, or quantized, is the more useful thing to hear.
            raise InputError(f"{self.source.model} has no tensor {name!r}; {nearest(name, self.tensors)}")
        return self.tensors[name]

    def files(self) -> list[Path]:
        """Every file that may be read, and so must never be overwritten."""
        return self.location.files()


class NoCheckpoint(Checkpoint):
    """For an IR that brings all of its own data."""

    def __init__(self) -> None:
        self.source, self.tensors = Source(model="", name=""), {}

    def side_file(self, name: str) -> dict[str, Any]:
        return {}

    def tensor(self, name: str) -> Tensor:
        raise InputError(f"{name} is a tensor, but the document names no checkpoint; give one with --model")

    def files(self) -> list[Path]:
        return []
