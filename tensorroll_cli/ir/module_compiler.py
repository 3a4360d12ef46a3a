"""From a plan's decision to the format of a compressed-tensors module."""

from ..formats.protocol import RowFormat
from ..planning.document import TensorPlan
from ..runtime.errors import InputError
from ..sources.scan import Scan, refuse_non_finite
from ..targets.compressed_tensors import CompressedModel
from ..targets.model import Parameter

_BY_BITS = {
    4: ("INT4:128", "INT4:64", "INT4", "INT4:channel"),
    8: ("INT8:128", "INT8:64", "INT8", "INT8:channel"),
    16: ("BF16",),
    32: ("F32",),
}


def module_format(model: CompressedModel, parameter: Parameter, entry: TensorPlan, found: Scan) -> RowFormat:
    """`bits` mean the longest groups that its rows allow."""
    offered, columns = model.formats(parameter), parameter.shape[-1] if parameter.shape else 1
    bits = entry.cost_params.bits if entry.cost_params and entry.cost_params.bits is not None else 8
    if not entry.format and bits not in _BY_BITS:
        raise InputError(f"{parameter.name}: compressed-tensors has 4, 8, 16 and 32 bits, not {bits}")
    names = (entry.format,) if entry.format else _BY_BITS[bits]
    if names[0] not in offered:
        raise InputError(f"{parameter.name}: in compressed-tensors it can be {', '.join(offered)}, but not {names[0]}")
    format = offered[next((name for name in names if not offered[name].refusal(columns)), names[0])]
    refuse_non_finite(parameter.name, found.non_finite)
    format.check(parameter.name, columns, found.largest)
    return format
