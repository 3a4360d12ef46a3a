"""Writing the roll container: a safetensors file with a manifest and checksums. docs/container.md specifies it."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ...formats.forms import Leaf, Raw, StorageForm
from ...formats.protocol import PlanarFormat
from ...runtime.errors import InputError, some
from ...sources.file_type import CONTAINER
from ...sources.private import without_private
from ...sources.tensor import ARRAY_TYPES, Tensor
from ...sources.windows import Slices, check_tiling, shape_of
from ..artifact import Artifact
from ..layout import Layout, Place, Stored
from ..safetensors_header import DIGITS, Entry, blank_slots, compact, lay_out, native_entry, seal, widest_first
from ..target import Publishing, TreeTarget
from .carried import compressed
from .container import MANIFEST, Container
from .manifest import CarriedFile, ContainerManifest, ManifestTensor, Part

_COMMANDS = (
    "# With tensorroll and its serve extra, for OpenAI's API at http://127.0.0.1:8080/v1:",
    "tensorroll serve {path}",
    "# Or, for a folder of plain weights:",
    "tensorroll restore {path} -o model/",
)
_PYTHON = (
    "from tensorroll_cli import load_model, load_tokenizer",
    "",
    "model = load_model({path!r})  # A model of transformers, whose weights stay packed.",
    "tokenizer = load_tokenizer({path!r})",
    "tokens = model.generate(**tokenizer('Once upon a time', return_tensors='pt'), max_new_tokens=20)",
    "print(tokenizer.decode(tokens[0]))",
)


class RollTarget(TreeTarget):
    name, noun, suffix, reader = "roll", "roll container", ".safetensors", Container

    @classmethod
    def publishing_of(cls, artifact: Artifact) -> Publishing:
        """Without its config and tokenizer, a container can only be restored."""
        return cls.publishing._replace(commands=_COMMANDS, python=_PYTHON) if artifact.carried else cls.publishing

    @classmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        end = 8 + int.from_bytes(header[:8], "little")
        return seal(CONTAINER, header[:end], digests) + header[end:]

    @cached_property
    def _carried(self) -> tuple[dict[str, CarriedFile], dict[str, bytes]]:
        """What the manifest says of each file, and the streams by their keys."""
        present = self.model.checkpoint.small_files() if self.options.carried else {}
        if missing := [name for name in self.options.carried or () if name not in present]:
            raise InputError(
                f"{self.source.model} lacks {some(missing)}, which the container is to carry; "
                "put that back, or remove it from `carried` in `target_options`"
            )
        files = {name: present[name] for name in self.options.carried or ()}
        described = {name: CarriedFile(data=f"#{name}", bytes=len(data)) for name, data in files.items()}
        return described, {described[name].data: stream for name, stream in compressed(files).items()}

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        taken = {place.tensor for tensor in tensors for place in (tensor.place, *tensor.also)}
        entries = []
        parts = dict[str, list[Part]]()
        wholes = dict[str, tuple[str, tuple[int, ...]]]()
        for tensor in tensors:
            if isinstance(tensor.format, PlanarFormat):
                raise InputError(f"{tensor.name}: `scale_dtype` is for compressed-tensors and MLX; leave it out")
            form = tensor.form or Leaf(format=tensor.format.name)
            entry = native_entry(tensor)
            native = entry and not tensor.slices and entry.dtype == self._whole(tensor.place, tensor, form)[0]
            if not (entry and native):
                key = f"{tensor.name}#{len(parts.get(tensor.name, ()))}"
                while key in taken:
                    key += "#"
                taken.add(key)
                size = form.bytes_of(tensor.shape)
                entry = Entry(key, "U8", (size,), size)
            entries.append(entry)
            for place in tensor.also if native else (tensor.place, *tensor.also):
                wholes[place.tensor] = self._whole(place, tensor, form)
                parts.setdefault(place.tensor, []).append(Part(data=entry.key, slices=place.slices, form=form))
        for entry in entries:
            if entry.key in parts or entry.key == "__metadata__" or entry.key in self._carried[1]:
                raise InputError(f"{entry.key}: it is stored twice, or its name is reserved")
        for name, tiles in parts.items():
            try:
                check_tiling(wholes[name][1], [part.slices for part in tiles])
            except InputError as error:
                raise InputError(f"{name}: {error}; EMIT each slice of it once") from error
        described = {
            name: ManifestTensor(dtype=dtype, shape=shape, parts=tuple(parts[name]))
            for name, (dtype, shape) in wholes.items()
        }
        return self._lay_out(described, entries)

    def _whole(self, place: Place, tensor: Stored, form: StorageForm) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape to restore: those of the source tensor whose name it takes, if it fits there."""
        dtype = form.dtype if isinstance(form, Raw) else (native_entry(tensor) or Entry("", "F32", (), 0)).dtype
        source = self.model.tensors.get(place.tensor)
        alike = source and (source.dtype == dtype if isinstance(form, Raw) else source.dtype in ARRAY_TYPES)
        if source and alike and shape_of(place.slices, source.shape) == tensor.shape:
            return source.dtype, source.shape
        if place.slices:
            raise InputError(f"{place.tensor}: `slices` must mark {list(tensor.shape)} values of a source tensor")
        return dtype, tensor.shape

    def _lay_out(self, described: dict[str, ManifestTensor], entries: Sequence[Entry]) -> Layout:
        """The carried files are known already, so they are written with the header. Their slots are the last."""
        files, streams = self._carried
        manifest = ContainerManifest(
            roll_version=2 if files else 1, **self.source.facts, tensors=described, files=files or None
        )
        slots = blank_slots(CONTAINER, len(entries))[CONTAINER]
        slots += "".join(hashlib.sha256(stream).hexdigest() for stream in streams.values())
        ours = {CONTAINER: slots, MANIFEST: compact(manifest.as_json())}
        metadata = ours | without_private(self.model.checkpoint.metadata) | dict(self.options.metadata or ())
        first = [Entry(key, "U8", (len(stream),), len(stream)) for key, stream in streams.items()]
        layout = lay_out(metadata, [*entries, *first], [*first, *widest_first(entries)])
        return replace(
            layout, header=layout.header + b"".join(streams.values()), offsets=layout.offsets[: len(entries)]
        )

    @property
    def carried_bytes(self) -> int:
        return sum(map(len, self._carried[1].values()))

    @cached_property
    def fixed_bytes(self) -> int:
        return self._lay_out({}, []).bytes + 7

    @cached_property
    def _most_bytes(self) -> int:
        return 4 * sum(tensor.bytes + 4096 for tensor in self.model.tensors.values())

    def index_bytes(
        self, tensor: Tensor, slices: Slices | None, form: StorageForm | None, shares: Tensor | None = None
    ) -> int:
        name = (shares or tensor).name
        key = f"{name}#0000" if form else name
        offsets = [self._most_bytes] * 2
        entry = {"dtype": "U8", "shape": offsets[:1]} if form else {"dtype": tensor.dtype, "shape": tensor.shape}
        size = 0 if shares else len(compact({key: entry | {"data_offsets": offsets}})) + DIGITS
        if form:
            part = Part(data=key, slices=slices, form=form)
            described = ManifestTensor(dtype=tensor.dtype, shape=tensor.shape, parts=(part,))
            size += len(compact(compact({tensor.name: described.as_json()})))
        return size
