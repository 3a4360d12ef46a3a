"""Reading the roll container."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...formats.forms import Raw, every_form
from ...models.language import LanguageModel
from ...runtime import limits
from ...runtime.documents import load_json, parse
from ...runtime.errors import DamagedError, InputError, some
from ...sources.file_type import CONTAINER
from ...sources.safetensors.file import own_metadata, read_metadata, read_tensors
from ...sources.side_files import is_small_file
from ...sources.tensor import ARRAY_TYPES, Tensor
from ...sources.windows import check_tiling, shape_of
from ..artifact import Artifact, Checksums, Encoding, Restorable
from ..layout import FILE_NAME
from ..safetensors_header import damaged, sealed_checksums
from .carried import expanded
from .manifest import ContainerManifest, ManifestTensor, Part

MANIFEST = "tensorroll.roll"


class _Header(NamedTuple):
    stored: dict[str, Tensor]
    manifest: ContainerManifest
    checksums: Checksums


class Container(Artifact):
    marks, only_ours = (CONTAINER,), True

    @cached_property
    def _header(self) -> _Header:
        path = self.path
        try:
            stored = {tensor.name: tensor for tensor in read_tensors(path)}
            fields = load_json(read_metadata(path)[MANIFEST], path)
            version = int(fields["roll_version"])
        except InputError as error:
            raise DamagedError(str(error)) from error
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise damaged(path, "its manifest cannot be read") from error
        if version > 2:
            raise InputError(f"{path}: roll_version {version} is newer than this release reads; upgrade tensorroll")
        checksums = sealed_checksums(CONTAINER, path, list(stored.values()))
        manifest = parse(ContainerManifest, fields, path)
        for name, described in manifest.tensors.items():
            try:
                _check(described, stored)
            except InputError as error:
                raise damaged(path, f"{name}: {error}") from error
        files = manifest.files or {}
        limits.CARRIED_BYTES.check(path, sum(file.bytes for file in files.values()))
        if wrong := [
            name
            for name, file in files.items()
            if not (is_small_file(name) and re.fullmatch(FILE_NAME, name) and file.data in stored)
        ]:
            raise damaged(path, f"it cannot carry {some(wrong)}")
        return _Header(stored, manifest, checksums)

    @cached_property
    def _tensors(self) -> dict[str, ManifestTensor]:
        """Those of the manifest, and those that safetensors itself describes."""
        stored, manifest, _ = self._header
        parts = [part for described in manifest.tensors.values() for part in described.parts]
        blobs = {part.data for part in parts if stored[part.data].dtype == "U8" and part.form != Raw(dtype="U8")}
        blobs |= {file.data for file in (manifest.files or {}).values()}
        native = {
            name: ManifestTensor(
                dtype=tensor.dtype, shape=tensor.shape, parts=(Part(data=name, form=Raw(dtype=tensor.dtype)),)
            )
            for name, tensor in stored.items()
            if name not in blobs
        }
        return dict(sorted((native | manifest.tensors).items()))

    def checksums(self, file: Path) -> Checksums:
        return self._header.checksums

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        """`language` makes no difference, as a container keeps the source's names and layout."""
        stored = self._header.stored
        return [
            Restorable(
                name,
                tensor.dtype,
                tensor.shape,
                tuple(Encoding(stored[part.data], None, part.form, part.slices) for part in tensor.parts),
            )
            for name, tensor in self._tensors.items()
        ]

    @property
    def carried(self) -> dict[str, Tensor]:
        stored, manifest, _ = self._header
        return {name: stored[file.data] for name, file in (manifest.files or {}).items()}

    def carried_file(self, name: str) -> bytes:
        try:
            return expanded((self._header.manifest.files or {})[name], self.carried[name])
        except InputError as error:
            raise damaged(self.path, str(error)) from error

    def restored_metadata(self) -> dict[str, str]:
        return own_metadata(self.path)

    @property
    def source_name(self) -> str | None:
        return self._header.manifest.name

    def listing(self) -> dict[str, Any]:
        return self._header.manifest.as_json() | {
            "tensors": {name: tensor.as_json() for name, tensor in self._tensors.items()}
        }


def _check(described: ManifestTensor, stored: dict[str, Tensor]) -> None:
    check_tiling(described.shape, [part.slices for part in described.parts])
    for part in described.parts:
        size = part.form.bytes_of(shape_of(part.slices, described.shape))
        if part.data not in stored or stored[part.data].bytes != size:
            raise InputError(f"{part.data} is missing, or is not the {size} bytes that its form takes")
        raw = any(isinstance(form, Raw) for form in every_form(part.form))
        only_copied = raw or described.dtype not in ARRAY_TYPES or 0 in described.shape
        if only_copied and (part.slices or part.form != Raw(dtype=described.dtype)):
            raise InputError(f"a {part.form.form} form cannot hold it as {described.dtype}")
