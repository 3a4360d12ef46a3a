"""A target: each tensor's blocks as bytes in a safetensors file, with a table of how to get them back."""

import json

from tensorroll_cli.formats import FORMATS, row_format_named
from tensorroll_cli.models.steps import Transposed
from tensorroll_cli.sources.safetensors.file import read_metadata, read_tensors
from tensorroll_cli.targets import safetensors_header as header
from tensorroll_cli.targets.artifact import Artifact, Encoding, Restorable
from tensorroll_cli.targets.layout import Stored
from tensorroll_cli.targets.target import FlatTarget

MARK = "tensorroll.crate"


class CrateFile(Artifact):
    marks = (MARK,)

    def checksums(self, file):
        return header.sealed_checksums(MARK, file, read_tensors(file))

    def restorables(self, language=None):
        table, tensors = json.loads(read_metadata(self.path)["table"]), []
        for data in read_tensors(self.path):
            format, shape, transposed = table[data.name]
            tensors.append(
                Restorable(
                    data.name,
                    "F32",
                    tuple(shape),
                    (Encoding(data, FORMATS[format]),),
                    (Transposed(),) if transposed else (),
                )
            )
        return tensors


class CrateTarget(FlatTarget):
    name, noun, suffix, reader = "crate", "crate", ".crate", CrateFile

    def __init__(self, model, source=None, options=None):
        super().__init__(model, source, options)
        self.parameters = [parameter.as_saved() for parameter in model.language("put in a crate").parameters]

    @classmethod
    def seal(cls, head, digests):
        return header.seal(MARK, head, digests)

    @classmethod
    def format_name(cls, text):
        return row_format_named(text).name

    def formats(self, parameter):
        return dict(sorted(FORMATS.items(), key=lambda item: item[1].bits))

    def for_bits(self, parameter, bits, largest):
        return "Q8_0"

    def fixed_bytes(self, parameters, limit):
        tensors = [Stored(parameter.source.name, FORMATS["F32"], parameter.shape) for parameter in parameters]
        return len(self.layout(tensors).header) + 8 * len(tensors)

    def layout(self, tensors):
        turned = {parameter.source.name for parameter in self.parameters if parameter.transposed}
        table = {tensor.name: (tensor.format.name, tensor.shape, tensor.name in turned) for tensor in tensors}
        entries = [header.Entry(tensor.name, "U8", (tensor.bytes,), tensor.bytes) for tensor in tensors]
        return header.lay_out(header.blank_slots(MARK, len(tensors)) | {"table": json.dumps(table)}, entries)
