"""An ordinary safetensors file, as `restore` writes it."""

from collections.abc import Sequence
from dataclasses import replace

from ..formats.forms import Raw
from ..sources import Checkpoint, Source
from .model import Layout, Parameter, Stored, TargetOptions
from .safetensors_header import Entry, lay_out


def native_entry(tensor: Stored) -> Entry | None:
    """None unless safetensors itself has its format."""
    if isinstance(tensor.form, Raw):
        return Entry(tensor.name, tensor.form.dtype, tensor.shape, tensor.form.bytes_of(tensor.shape))
    if tensor.form is None and tensor.format.block_size == 1:
        return Entry(tensor.name, tensor.format.name, tensor.shape, tensor.format.bytes_of(tensor.shape))
    return None


class PlainModel:
    def __init__(self, checkpoint: Checkpoint, source: Source, options: TargetOptions) -> None:
        self._checkpoint, self._source = checkpoint, source
        self._metadata = checkpoint.metadata | dict(options.metadata or ())
        self.parameters: Sequence[Parameter] = ()
        self.constants: dict[str, tuple[float, ...]] = {}
        self.settings: dict[str, str | bool | int | float] = {}
        self.dropped: dict[str, str] = {}
        self.layers = 0

    def padded(self, tensor_bytes: int) -> int:
        return tensor_bytes

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        """A tensor may come in bands, in the order of the file, whose `slices` name every axis."""
        wholes, within = dict[str, Entry](), []
        for tensor in tensors:
            if entry := native_entry(tensor):
                within.append(before := wholes[entry.key].bytes if entry.key in wholes else 0)
                shape = tuple(pair[1] for pair in tensor.slices if pair) if tensor.slices else entry.shape
                wholes[entry.key] = entry._replace(shape=shape, bytes=before + entry.bytes)
        layout = lay_out(self._metadata, list(wholes.values()))
        starts = dict(zip(wholes, layout.offsets, strict=True))
        return replace(layout, offsets=tuple(starts[one.name] + at for one, at in zip(tensors, within, strict=True)))
