"""What is settled before anything is measured: which tensors are copies, and which must be kept exactly."""

import math
import re

import numpy as np

from ...formats.forms import Leaf, StorageForm
from ...formats.forms.encoder import FormEncoder
from ...sources.scan import Scan
from ...sources.tensor import Tensor, Values, widened

_BUFFERS = re.compile(r"(^|\.)(attn\.(masked_)?bias|inv_freq|running_(mean|var)|(\w+_)?mask)$")
BAND_WEIGHTS = 1 << 22
_LONGEST_VECTOR = 1 << 16
_WIDEST_VALUE = 1e9
_FEW_LEVELS = Leaf(format="CB2:tensor")


def identity(tensor: Tensor, scanned: Scan) -> object:
    return tensor.dtype, tensor.shape, scanned.chunks


def why_exact(tensor: Tensor, scanned: Scan) -> str | None:
    size = math.prod(tensor.shape)
    if not tensor.numeric:
        return f"{tensor.dtype} is only copied" if size else "it is empty"
    if _BUFFERS.search(tensor.name):
        return "a buffer, kept bit for bit"
    if size == max(tensor.shape, default=1) and size <= _LONGEST_VECTOR:
        return "a vector: few bytes, and its errors reach every output"
    if scanned.largest > _WIDEST_VALUE:
        return f"a value of {scanned.largest:.3g} would drown the others"
    return None


def exact_form(values: Values, dtype: str, encoder: FormEncoder) -> StorageForm | None:
    """A smaller form that gives these very bits back, as for a mask."""
    if (
        len(np.unique(values.flat[:: values.size // 256 + 1 | 1])) > 4
        or not np.abs(widened(values)).max() <= _WIDEST_VALUE
    ):
        return None
    restored = encoder.restore(_FEW_LEVELS, values.shape, encoder.encode(_FEW_LEVELS, widened(values)), dtype)
    return _FEW_LEVELS if restored.tobytes() == values.tobytes() else None
