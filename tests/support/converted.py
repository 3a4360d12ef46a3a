"""GGUF files as a converter writes them, through the gguf package."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType


def write(path, tensors, keys=lambda writer: None, architecture="without_warnings-of", **options):
    """`tensors` has, by name, the values and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    keys(writer)
    for name, (values, kind) in tensors.items():
        values = np.ascontiguousarray(values)
        data = gguf.quantize(values, TYPES[kind]) if kind else values
        writer.add_tensor(name, data, raw_dtype=kind and TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def raw(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
