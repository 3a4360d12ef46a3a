"""What `restore` writes: an ordinary safetensors file, alone or in a folder as transformers loads it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ..models.language import LanguageModel
from ..models.prefixes import Prefixes
from ..runtime.documents import load_json
from ..runtime.errors import InputError
from ..sources.file_type import file_type
from ..sources.safetensors.shards import SINGLE
from .artifact import Artifact
from .layout import Layout, Stored
from .safetensors_header import Entry, lay_out, native_entry
from .shards import Shard, joined, small_files
from .target import Target


class PlainFile(Artifact):
    """Any file that no target knows. Only a record can vouch for it."""

    marks = ()

    def checksums(self, file: Path) -> NoReturn:
        self.restorables()

    def restorables(self, language: LanguageModel | None = None) -> NoReturn:
        cause = file_type(self.path).fault or "it is no quantized model; give one, such as `quantize` writes"
        raise InputError(f"{self.path}: {cause}")


class RestoredTarget(Target):
    name, noun, suffix, reader = "restored", "safetensors file", ".safetensors", PlainFile
    joins_parts, checksummed, activity = True, False, "Restoring"

    @classmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        return header

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        """A tensor may come in bands, in the order of the file, whose `slices` name every axis."""
        wholes = dict[str, Entry]()
        within = []
        for tensor in tensors:
            if entry := native_entry(tensor):
                before = wholes[entry.key].bytes if entry.key in wholes else 0
                within.append(before)
                shape = tuple(pair[1] for pair in tensor.slices if pair) if tensor.slices else entry.shape
                wholes[entry.key] = entry._replace(shape=shape, bytes=before + entry.bytes)
        layout = lay_out(self.model.checkpoint.metadata, list(wholes.values()))
        starts = dict(zip(wholes, layout.offsets, strict=True))
        offsets = tuple(starts[tensor.name] + before for tensor, before in zip(tensors, within, strict=True))
        return replace(layout, offsets=offsets)


class RestoredFolderTarget(RestoredTarget):
    name, noun, suffix = "restored-folder", "folder", ""

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        files = self.model.checkpoint.small_files()
        weights = super().layout(_loadable(tensors, files.get("config.json")))
        return joined([Shard(SINGLE, weights), *small_files(files)])


def _loadable(tensors: Sequence[Stored], config: bytes | None) -> Sequence[Stored]:
    """Under names that transformers finds."""
    try:
        settings = load_json(config or "{}", "config.json")
    except ValueError as error:
        raise InputError(f"the config.json that it carries is not valid JSON: {error}") from error
    prefixes = Prefixes(settings if isinstance(settings, dict) else {}, headless=True)
    names = prefixes.renamings(tensor.name for tensor in tensors)
    return [replace(tensor, name=names[tensor.name]) for tensor in tensors]
