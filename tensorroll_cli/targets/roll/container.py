"""Reading the roll container."""

from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ...formats.forms import Leaf, Raw, every_form
from ...formats.forms.encoder import FormEncoder
from ...formats.hessian import Floats
from ...runtime.documents import load_json, parse
from ...runtime.errors import DamagedError, InputError
from ...sources.safetensors.file import ROLL_CHECKSUMS, ROLL_MANIFEST, read_metadata, read_tensors
from ...sources.tensor import ARRAY_TYPES, Values, widened
from ...sources.windows import shape_of, spans_of
from ..model import Parameter, Place, Role
from ..safetensors_header import is_sealed, mismatches
from .manifest import Described, Manifest, Part, check_tiling


class Container:
    def __init__(self, path: Path) -> None:
        """Checks the header. The tensors' checksums are `problems`' business."""
        self.path, self.bytes = path, path.stat().st_size
        try:
            self.stored = {tensor.name: tensor for tensor in read_tensors(path)}
            metadata = read_metadata(path)
            fields, self._slots = load_json(metadata[ROLL_MANIFEST], path), str(metadata[ROLL_CHECKSUMS])
            version = int(fields["roll_version"])
        except InputError as error:
            raise DamagedError(str(error)) from error
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise self._damaged("its manifest cannot be read") from error
        if version > 1:
            raise InputError(f"{path}: roll_version {version} is newer than this release reads; upgrade tensorroll")
        with path.open("rb") as file:
            header = (start := file.read(8)) + file.read(int.from_bytes(start, "little"))
        if not is_sealed(ROLL_CHECKSUMS, header):
            raise self._damaged("its header does not match its checksum")
        if self.bytes != len(header) + sum(tensor.bytes for tensor in self.stored.values()):
            raise self._damaged("it has bytes that belong to no tensor")
        self.manifest = parse(Manifest, fields, path)
        for name, described in self.manifest.tensors.items():
            try:
                self._check(described)
            except InputError as error:
                raise self._damaged(f"{name}: {error}") from error

        parts = [part for described in self.manifest.tensors.values() for part in described.parts]
        blobs = {p.data for p in parts if self.stored[p.data].dtype == "U8" and p.form != Raw(dtype="U8")}
        native = {
            name: Described(dtype=one.dtype, shape=one.shape, parts=(Part(data=name, form=Raw(dtype=one.dtype)),))
            for name, one in self.stored.items()
            if name not in blobs
        }
        self.tensors = dict(sorted((native | self.manifest.tensors).items()))
        """Every tensor that it restores."""

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path}: it is damaged: {cause}; copy or build it again")

    def _check(self, described: Described) -> None:
        check_tiling(described.shape, [part.slices for part in described.parts])
        for part in described.parts:
            size = part.form.bytes_of(shape_of(part.slices, described.shape))
            if part.data not in self.stored or self.stored[part.data].bytes != size:
                raise InputError(f"{part.data} is missing, or is not the {size} bytes that its form takes")
            raw = any(isinstance(form, Raw) for form in every_form(part.form))
            only_copied = raw or described.dtype not in ARRAY_TYPES or 0 in described.shape
            if only_copied and (part.slices or part.form != Raw(dtype=described.dtype)):
                raise InputError(f"a {part.form.form} form cannot hold it as {described.dtype}")

    def spans(self) -> dict[str, range]:
        return {name: range(one.offset, one.offset + one.bytes) for name, one in self.stored.items()}

    def problems(self, digests: Mapping[str, bytes]) -> list[str]:
        return mismatches(self._slots, digests)

    def read(self, name: str, encoder: FormEncoder) -> Values:
        """Of a tensor of floats."""
        described = self.tensors[name]
        values = np.empty(described.shape, ARRAY_TYPES[described.dtype])
        for part in described.parts:
            form = Leaf(format=described.dtype) if isinstance(part.form, Raw) else part.form
            data, shape = self.stored[part.data].raw().read(range(1))[0], shape_of(part.slices, described.shape)
            values[spans_of(part.slices, described.shape)] = encoder.restore(form, shape, data, described.dtype)
        return values


class RollWeights:
    """A container as `eval` sees it."""

    def __init__(self, container: Container, parameters: list[Parameter], encoder: FormEncoder) -> None:
        self.path, self.bytes, self._container, self._encoder = container.path, container.bytes, container, encoder
        self._head = [parameter for parameter in parameters if parameter.role in (Role.EMBEDDING, Role.HEAD)][-1]
        self._stack = lru_cache(maxsize=1)(partial(container.read, encoder=encoder))
        for parameter in parameters:
            place = parameter.within or Place(tensor=parameter.source.name)
            found = container.tensors.get(place.tensor)
            if not found or not _holds(found.shape, parameter) or found.dtype not in ARRAY_TYPES:
                raise InputError(
                    f"{self.path}: it has no {parameter.source.name} of the shape {list(parameter.source.shape)}; "
                    "give the checkpoint that it was made from with --against"
                )

    def of_head(self) -> Floats:
        return self.in_source_order(self._head)

    def in_source_order(self, parameter: Parameter) -> Floats:
        if parameter.within:
            stack = self._stack(parameter.within.tensor)
            return widened(stack[spans_of(parameter.within.slices, stack.shape)]).reshape(parameter.source.shape).copy()
        return widened(self._container.read(parameter.source.name, self._encoder))


def _holds(shape: tuple[int, ...], parameter: Parameter) -> bool:
    if not (parameter.expert and parameter.within):
        return shape == parameter.source.shape
    rows, columns = parameter.source.shape
    return shape == (parameter.expert.of, rows if parameter.role == Role.DOWN else 2 * rows, columns)
