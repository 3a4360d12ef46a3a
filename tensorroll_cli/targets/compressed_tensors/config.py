"""The `quantization_config` of config.json: which modules have which scheme."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...formats.fp4 import PlanarFp4
from ...formats.group import GroupFormat
from ...formats.protocol import PlanarFormat
from ...models.parameters import EMBEDDING, Parameter
from ...runtime.observer import warn
from ..layout import Stored
from .names import EXPERTS, Names

_STORAGE = {"FP8": "naive-quantized", "NVFP4": "nvfp4-pack-quantized", "MXFP4": "mxfp4-pack-quantized"}
_SCALE_DTYPES = {"F8_E4M3": "torch.float8_e4m3fn", "U8": "torch.uint8"}


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _weights(format: PlanarFormat) -> dict[str, object]:
    per_channel = isinstance(format, GroupFormat) and format.per_channel
    by_groups = "tensor_group" if format.name == "NVFP4" else "group"
    weights: dict[str, object] = {
        "num_bits": format.code_bits,
        "type": "float" if format.name in _STORAGE else "int",
        "symmetric": True,
        "strategy": "channel" if per_channel else by_groups,
        "group_size": None if per_channel else format.block_size,
        "dynamic": False,
        "actorder": None,
    }
    if isinstance(format, PlanarFp4):
        return weights | {"group_size": format.group, "scale_dtype": _SCALE_DTYPES[format.scale_dtype]}
    return weights


def quantization_config(tensors: Sequence[Stored], parameters: Sequence[Parameter], names: Names) -> dict[str, object]:
    """vLLM wants every Linear module to be a target or ignored."""
    schemes = dict[str, PlanarFormat]()
    targets = defaultdict(list)
    by_name = {names.stored(parameter.source.name): parameter for parameter in parameters}
    embeddings = {name for name, parameter in by_name.items() if parameter.role == EMBEDDING}
    ignored = [] if any(tensor.name.endswith("lm_head.weight") for tensor in tensors) else ["re:.*lm_head$"]
    for tensor in tensors:
        parameter = by_name.get(tensor.name)
        if isinstance(tensor.format, PlanarFormat) and not tensor.format.bare:
            schemes[tensor.format.name] = tensor.format
            targets[tensor.format.name].append(names.target(tensor.name, parameter))
        elif len(tensor.shape) == 2 and tensor.name.endswith(".weight") and tensor.name not in embeddings:
            ignored.append(names.target(tensor.name, parameter))
    ignored += names.drafts
    if schemes and EXPERTS in ignored:
        warn("the experts stay floats, and transformers loads such a folder only if they are quantized; give them INT8")
    storage = {name: _STORAGE.get(name, "pack-quantized") for name in schemes}
    groups = {
        f"group_{number}": {
            "targets": _unique(targets[name]),
            "weights": _weights(format),
            "input_activations": None,
            "output_activations": None,
            "format": storage[name],
        }
        for number, (name, format) in enumerate(schemes.items())
    }
    kinds = set(storage.values()) or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _unique(ignored),
        "kv_cache_scheme": None,
    }
