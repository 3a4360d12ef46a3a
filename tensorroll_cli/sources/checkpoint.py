"""What every source of weights offers: its tensors, and the files beside them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ..runtime.documents import is_present, read_json
from ..runtime.errors import InputError
from .file_type import is_container
from .location import Location, Source
from .safetensors.shards import INDEX, SINGLE, read_index
from .side_files import companions, is_code, is_side_file, names_in, plain_config
from .tensor import Tensor


class Checkpoint(ABC):
    """Weights are fetched and opened on first use, so that a bad config costs no download."""

    suffix: ClassVar[str]
    """Of its weight files."""

    def __init__(self, location: Location) -> None:
        self.location, self.source, self.folder = location, location.source, location.folder
        self._side_files: dict[str, dict[str, Any]] = {}

    @classmethod
    def claims(cls, location: Location) -> bool:
        return location.file.suffix == cls.suffix if location.file else any(location.folder.glob(f"*{cls.suffix}"))

    @abstractmethod
    def read_tensors(self) -> dict[str, Tensor]: ...

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        """The tensors as its files have them."""
        return self.read_tensors()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors as the weights that they stand for: FP8 multiplied by its scales, for example."""
        return self.stored

    @property
    def dropped(self) -> dict[str, str]:
        """The stored tensors that `tensors` leaves out, each with the reason."""
        return {}

    @property
    def metadata(self) -> dict[str, str]:
        return {}

    def side_paths(self) -> dict[str, Path]:
        """The files beside the weights, by name."""
        return {name: self.folder / name for name in names_in(self.folder)}

    def small_files(self) -> dict[str, bytes]:
        """What transformers needs beside plain weights: the config, the tokenizer and such. None without a config."""
        config = self.side_file("config.json")
        if not config or self._is_beside_other_weights:
            return {}
        files = {"config.json": plain_config(config, self.path_of("config.json"))}
        return files | companions(self.folder, self.side_paths())

    @property
    def _is_beside_other_weights(self) -> bool:
        """Whether the config describes other weights in the folder, and not these."""
        named = self.side_file("config.json").get("transformers_weights")
        index = self.folder / INDEX
        if named:
            described = {str(named)}
        elif index.exists():
            described = set(read_index(index).values())
        else:
            described = {SINGLE}
        opened = {tensor.path.name for tensor in self.stored.values()}
        return described.isdisjoint(opened) and any((self.folder / name).exists() for name in described)

    def path_of(self, name: str) -> Path:
        """Of a file beside the weights, whether it is there or not."""
        return self.folder / name

    def side_file(self, name: str) -> dict[str, Any]:
        """A JSON file beside the weights, read once; empty where there is none."""
        if name not in self._side_files:
            path = self.path_of(name)
            self._side_files[name] = read_json(path) if is_present(path) else {}
        return self._side_files[name]

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` of config.json; empty where there is none."""
        config = self.side_file("config.json")
        for settings in (config.get("text_config"), config):
            quantization = settings.get("quantization_config") if isinstance(settings, dict) else None
            if quantization and isinstance(quantization, dict):
                return quantization
        return {}

    @property
    def unread_quantization(self) -> dict[str, Any]:
        """That config, unless `tensors` undoes what it describes, or it describes what is not there."""
        return self.quantization

    @cached_property
    def config(self) -> dict[str, Any]:
        """The top level, overridden by `text_config`; or nothing. Refuses what is not a full model in floats."""
        config = self.side_file("config.json")
        if quantization := self.unread_quantization:
            if "load_in_4bit" in quantization:
                implied = "bitsandbytes"
            elif "quantization" in config:
                implied = "MLX"
            else:
                implied = "unnamed"
            method = quantization.get("quant_method", implied)
            raise InputError(f"{self.source.model} is already quantized ({method}); give its F32, F16 or BF16 original")
        nested = config.get("text_config")
        if isinstance(nested, dict):
            config = config | nested
        return {key: value for key, value in config.items() if key != "quantization_config"}

    def refuse_quantized(self) -> None:
        """By its config and, as that may be missing, by the names of its tensors."""
        _ = self.config
        for name in self.tensors:
            if name.endswith((".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".weight.absmax")):
                raise InputError(
                    f"{self.source.model} is already quantized (it has {name}); give its F32, F16 or BF16 original"
                )

    def files(self) -> list[Path]:
        """Every file that may be read, and so must never be overwritten."""
        weights = [path for path in self.folder.glob(f"*{self.suffix}") if not is_container(path)]
        others = [self.folder / name for name in names_in(self.folder) if is_side_file(name) or is_code(name)]
        return [*filter(None, [self.location.file]), *weights, *others]


class GivenTensors(Checkpoint):
    """With no folder: an artifact's stored bytes, or nothing, for an IR that brings its own data."""

    def __init__(
        self,
        path: Path | None = None,
        tensors: Mapping[str, Tensor] = {},
        metadata: Mapping[str, str] = {},
        files: Mapping[str, bytes] = {},
    ):
        source = Source(model=str(path.absolute()), name=path.name) if path else Source(model="", name="")
        super().__init__(Location(source, Path()))
        self._tensors = dict(tensors)
        self._metadata = dict(metadata)
        self._files = dict(files)

    def read_tensors(self) -> dict[str, Tensor]:
        return self._tensors

    @property
    def metadata(self) -> dict[str, str]:
        return self._metadata

    def side_file(self, name: str) -> dict[str, Any]:
        return {}

    def small_files(self) -> dict[str, bytes]:
        return self._files

    def files(self) -> list[Path]:
        return []
