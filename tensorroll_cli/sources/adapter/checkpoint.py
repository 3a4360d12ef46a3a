"""A checkpoint with an adapter merged into it. Nothing is written: each window is merged as it is read."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...runtime.documents import is_present
from ...runtime.errors import InputError, some
from .. import hub
from ..checkpoint import Checkpoint
from ..location import Location
from ..safetensors.file import read_tensors
from ..side_files import LEGAL, VOCABULARIES, is_side_file, is_tokenizer_file, names_in
from ..tensor import Tensor
from .config import AdapterConfig, MlxConfig
from .mlx_lm import MlxAdapter
from .peft import PeftAdapter
from .placing import Merge


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, adapter: Location, config: AdapterConfig) -> None:
        super().__init__(replace(base.location, source=base.source.model_copy(update={"adapter": adapter.source})))
        self._base, self._adapter, self._config = base, adapter, config

    @cached_property
    def _merge(self) -> Merge:
        source, config = self._adapter.source, self._config
        path = self._adapter.folder / config.weights
        if source.hub_revision:
            hub.fetch_weights(source.model, path.parent, path.name)
        if not is_present(path):
            pickled = "a .bin file is a pickle, which is never opened, so save the adapter again with `save_pretrained`"
            remedy = "copy the last checkpoint to that name" if isinstance(config, MlxConfig) else pickled
            raise InputError(f"{source.model}: no {path.name}; {remedy}")
        stored = read_tensors(path)
        merge = Merge(self._base, self._adapter, config.base_model_name_or_path)
        if not stored:
            merge.refuse_incomplete(f"{path.name} has no tensors")
        if empty := [tensor.name for tensor in stored if not tensor.bytes]:
            merge.refuse_incomplete(f"{some(empty)} in {path.name} is empty")
        adapter = MlxAdapter(merge, config) if isinstance(config, MlxConfig) else PeftAdapter(merge, config)
        adapter.apply(stored)
        return merge

    def read_tensors(self) -> dict[str, Tensor]:
        return self._merge.tensors

    @property
    def dropped(self) -> dict[str, str]:
        return self._base.dropped

    @property
    def metadata(self) -> dict[str, str]:
        return self._base.metadata

    @property
    def unread_quantization(self) -> dict[str, Any]:
        return self._base.unread_quantization

    @cached_property
    def _own_names(self) -> set[str]:
        """Those of the adapter's files that take the place of the base's."""
        names = names_in(self._adapter.folder)
        return {name for name in names if is_tokenizer_file(name) or name == "generation_config.json"}

    def side_paths(self) -> dict[str, Path]:
        """A vocabulary brings its whole tokenizer, as the base's other files may contradict it."""
        whole = not self._own_names.isdisjoint(VOCABULARIES)
        kept = {name: path for name, path in self._base.side_paths().items() if not (whole and is_tokenizer_file(name))}
        folder = self._adapter.folder
        legal = {f"{name}.adapter": folder / name for name in names_in(folder) if LEGAL.fullmatch(name)}
        return kept | legal | {name: folder / name for name in self._own_names}

    def path_of(self, name: str) -> Path:
        return self.side_paths().get(name) or (self._adapter.folder if is_tokenizer_file(name) else self.folder) / name

    def side_file(self, name: str) -> dict[str, Any]:
        settings = super().side_file(name)
        return settings | self._config_changes if name == "config.json" and settings else settings

    @cached_property
    def _config_changes(self) -> dict[str, Any]:
        merge = self._merge
        changes: dict[str, Any] = {}
        if merge.untied:
            changes["tie_word_embeddings"] = False
        name = merge.embedding
        if name and merge.tensors[name].shape[0] != merge.base_tokens:
            changes["vocab_size"] = merge.tensors[name].shape[0]
        nested = self._base.side_file("config.json").get("text_config")
        return changes | ({"text_config": nested | changes} if isinstance(nested, dict) else {})

    def files(self) -> list[Path]:
        folder = self._adapter.folder
        return [
            *self._base.files(),
            folder / self._config.weights,
            *(folder / name for name in names_in(folder) if is_side_file(name)),
        ]
