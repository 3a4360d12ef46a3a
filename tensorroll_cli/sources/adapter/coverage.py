"""The modules of a base that a trained model had, so that an adapter which lacks some of its own is noticed."""

import re
from collections.abc import Collection, Iterator

from .placing import Merge
from .sites import common_name

IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<number>\d+)\.(?P<kind>.+)")
_TEXT_STACKS = ("layers", "h")
_SHARED_KEYS = re.compile(r"self_attn\.[kv]_")


def text_layers(merge: Merge) -> int:
    """A checkpoint may have more, for multi-token prediction."""
    layers = merge.base.config.get("num_hidden_layers") or merge.base.config.get("n_layer")
    return layers if isinstance(layers, int) else 0


def is_built(merge: Merge, number: int, kind: str) -> bool:
    """Of a text layer's module. Gemma's checkpoints have keys and values for layers that reuse an earlier one's."""
    shared = merge.base.config.get("num_kv_shared_layers")
    reusing = shared if isinstance(shared, int) and _SHARED_KEYS.match(kind) else 0
    return number < text_layers(merge) - reusing


def layer_modules(merge: Merge, trained: Collection[str], untouched_text: bool) -> Iterator[tuple[str, int]]:
    """Each with its weight's number of axes, and named as the `trained` ones are.

    Only stacks of layers that have some of those count, as the class that was trained may have lacked a tower.
    """
    spellings = {common_name(layer["stack"]): layer["stack"] for layer in map(IN_LAYER.fullmatch, trained) if layer}
    experts_apart = any(re.search(r"\.experts\.\d", module) for module in trained)
    for name, tensor in merge.base.tensors.items():
        layer = IN_LAYER.fullmatch(name.removesuffix(".weight"))
        if not (layer and name.endswith(".weight")) or (".experts." in name and not experts_apart):
            continue
        stack = common_name(layer["stack"])
        if stack in _TEXT_STACKS:
            wanted = (untouched_text or stack in spellings) and is_built(merge, int(layer["number"]), layer["kind"])
        else:
            wanted = stack in spellings
        if wanted:
            yield f"{spellings.get(stack, layer['stack'])}.{layer['number']}.{layer['kind']}", len(tensor.shape)


def expert_modules(merge: Merge) -> Iterator[str]:
    """Those of the text layers that transformers holds stacks in."""
    for number in range(min(text_layers(merge), len(merge.base.tensors))):
        for experts in f"model.layers.{number}.mlp.experts", f"model.layers.{number}.experts":
            if merge.sites.of(f"{experts}.0.down_proj.weight"):
                yield experts
