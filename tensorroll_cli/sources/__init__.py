"""Finding, checking and reading safetensors checkpoints, with their config and tokenizer files."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..models.stacks import View, expert_views
from ..runtime.documents import is_present, read_json
from ..runtime.errors import InputError, nearest
from .location import Location, Source, locate
from .safetensors.file import read_metadata
from .safetensors.fp8 import multiplied_out, scheme_of
from .safetensors.shards import find_tensors
from .tensor import Tensor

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
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` of config.json; empty where there is none."""
        config = self.side_file("config.json")
        found = [one.get("quantization_config") for one in (config.get("text_config"), config) if isinstance(one, dict)]
        return next((one for one in found if isinstance(one, dict) and one), {})

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        """As its files have them."""
        return find_tensors(self.folder, self.location.fetch_weights())

    @cached_property
    def _opened(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        stored = self.stored
        if not any(one.dtype.startswith("F8_") or "weight_scale" in one.name for one in stored.values()):
            return stored, {}
        scheme = scheme_of(self.quantization, self.folder / "config.json")
        return (stored, {}) if self.quantization and not scheme else multiplied_out(stored, scheme)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """FP8 weights come multiplied out, and without their scales."""
        return self._opened[0]

    @cached_property
    def scales(self) -> dict[str, str]:
        """The tensors of an FP8 checkpoint that `tensors` leaves out, each with the reason."""
        return self._opened[1]

    @cached_property
    def views(self) -> dict[str, View]:
        """Each matrix of any stacked experts, which `tensor` knows by name too."""
        return expert_views(self.tensors, str(self.side_file("config.json").get("model_type")))

    @cached_property
    def metadata(self) -> dict[str, str]:
        """Of its files; the first has the last word."""
        paths = sorted({tensor.path for tensor in self.tensors.values()}, reverse=True)
        found = [keys for keys in map(read_metadata, paths) if isinstance(keys, dict)]
        return {key: str(text) for keys in found for key, text in keys.items() if not key.startswith("tensorroll.")}

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            if name in self.views:
                return self.views[name].tensor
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

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        return {}

    def side_file(self, name: str) -> dict[str, Any]:
        return {}

    def tensor(self, name: str) -> Tensor:
        raise InputError(f"{name} is a tensor, but the document names no checkpoint; give one with --model")

    def files(self) -> list[Path]:
        return []
