"""The bytes of weights that llama-quantize stores under each preset, when it is given an importance matrix."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...formats import FORMATS
from ...formats.presets import PRESETS
from ...runtime.sizes import rounded
from ...sources.gguf.header import ALIGNMENT
from .outline import Outline, TensorOutline

_KINDS = {
    "head": r"^output\.weight",
    "embedding": r"^(per_layer_)?token_embd\.weight",
    "value": r"attn_(v|qkv|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "out": r"attn_output\.weight",
    "down": r"ffn_down",
    "up": r"ffn_(up|gate)",
}
_NEVER_ENCODED = re.compile("altup|laurel|per_layer_model_proj")
_UNDER_3_BITS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M")
_FOR_ODD_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

# What a preset gives a kind of tensor in place of its usual format.
_EMBEDDING = dict.fromkeys(_UNDER_3_BITS, "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M", "IQ3_XXS"), "IQ3_S")
_STEP_UP = dict.fromkeys(_UNDER_3_BITS, "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_VALUE = _STEP_UP | {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_SHARED_VALUE = dict.fromkeys((*_UNDER_3_BITS, "Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
_SHARED_VALUE |= {"IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
_QUERY_OR_KEY = {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}
_OUT = {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S", "Q2_K": "Q3_K"}
_OUT |= {"IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_NOT_RAISED_FOR_8_EXPERTS = ("Q2_K_S", "Q3_K_L", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
_DOWN = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_EARLY_DOWN = _STEP_UP | {"Q2_K_S": "Q4_K", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"}
_FAVOURED = {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}


class _Position(NamedTuple):
    """How far through the model a tensor is, among its like or by its layer."""

    at: int
    of: int

    @property
    def early(self) -> bool:
        return self.at < self.of // 8

    @property
    def outer(self) -> bool:
        return self.early or self.at >= 7 * self.of // 8

    @property
    def favoured(self) -> bool:
        return self.outer or (self.at - self.of // 8) % 3 == 2


class _Mix:
    """The format that llama-quantize gives each tensor under one preset."""

    def __init__(self, outline: Outline, preset: str) -> None:
        self._outline, self._preset, self._usual = outline, preset, PRESETS[preset].mostly
        self._experts = outline.number("expert_count")
        self._low = preset in _UNDER_3_BITS
        heads = outline.by_layer("attention.head_count")[:1] or [0]
        kv_heads = outline.by_layer("attention.head_count_kv", heads[0])[:1] or [0]
        self._sharing = heads[0] // kv_heads[0] if kv_heads[0] else 0

    def formats(self) -> Iterator[tuple[TensorOutline, str]]:
        kinds = defaultdict(list)
        for tensor in sorted(self._outline.tensors, key=lambda tensor: (_layer(tensor), tensor.name)):
            if tensor.kept_bytes is None:
                matching = (kind for kind, rule in _KINDS.items() if re.search(rule, tensor.name))
                kinds[next(matching, "")].append(tensor)
        if "head" not in kinds:
            kinds["head"] = kinds.pop("embedding", [])
        for kind, tensors in kinds.items():
            for at, tensor in enumerate(tensors):
                by_layer = kind == "up" or (kind == "down" and self._experts > 1 and not self._low)
                place = _Position(
                    _layer(tensor) if by_layer else at, len(tensors) if kind == "value" else self._outline.layers
                )
                wanted = self._wanted(kind, place, tensor) if self._preset != "Q8_0" else None
                if _NEVER_ENCODED.search(tensor.name):
                    yield tensor, "F16"
                else:
                    yield tensor, _legal(wanted or self._usual, tensor.shape[-1])

    def _wanted(self, kind: str, place: _Position, tensor: TensorOutline) -> str | None:
        preset = self._preset
        eight = self._experts == 8
        match kind:
            case "head" if tensor.shape[-1] % FORMATS[self._usual].block_size:
                return "Q8_0"
            case "head":
                return "Q5_K" if self._low or preset == "IQ3_XXS" else "Q6_K"
            case "embedding":
                return _EMBEDDING.get(preset)
            case "key" | "value" if eight:
                return "Q4_K" if self._low else "Q8_0"
            case "value":
                return self._value(place)
            case "query" | "key":
                return _QUERY_OR_KEY.get(preset)
            case "out" if eight:
                return None if preset in _NOT_RAISED_FOR_8_EXPERTS else "Q5_K"
            case "out":
                return _OUT.get(preset)
            case "down":
                return self._down(place)
            case "up" if preset == "IQ3_XS" and not place.outer:
                return "IQ3_XXS"
        return None

    def _value(self, place: _Position) -> str:
        preset = self._preset
        shared = self._sharing >= 4 or (self._low and self._experts >= 4)
        steps_up = _VALUE | (_SHARED_VALUE if shared else {}) | (_FAVOURED if place.favoured else {})
        format = steps_up.get(preset, self._usual)
        like_70b = self._outline.layers == 80 and self._sharing > 1 and not self._low
        first_few = place.at < {"Q3_K_M": 2, "Q4_K_S": 4}.get(preset, 0)
        return "Q5_K" if first_few or (like_70b and format in ("Q3_K", "Q4_K")) else format

    def _down(self, place: _Position) -> str | None:
        if self._preset == "Q3_K_M" and place.at < place.of // 16:
            return "Q5_K"
        favoured = _FAVOURED | ({"IQ3_M": "Q4_K"} if self._experts == 8 else {})
        return (_DOWN | (_EARLY_DOWN if place.early else {}) | (favoured if place.favoured else {})).get(self._preset)


def _layer(tensor: TensorOutline) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", tensor.name)
    return int(match[1]) if match else -1


def _legal(name: str, columns: int) -> str:
    choices = name, _FOR_ODD_ROWS.get(name, "IQ4_NL"), "F16"
    return next(choice for choice in choices if columns % FORMATS[choice].block_size == 0)


def preset_bytes(outline: Outline, preset: str) -> int:
    encoded = (FORMATS[name].bytes_of(tensor.shape) for tensor, name in _Mix(outline, preset).formats())
    return sum(rounded(size, ALIGNMENT) for size in (*encoded, *(tensor.kept_bytes or 0 for tensor in outline.tensors)))


def nearest_preset(outline: Outline, size: int) -> str | None:
    """None where plain 16-bit floats are nearer. Of presets that have one size, the name that promises least."""
    floats = sum(
        2 * math.prod(tensor.shape) if tensor.kept_bytes is None else tensor.kept_bytes for tensor in outline.tensors
    )
    sizes: dict[str | None, int] = {name: preset_bytes(outline, name) for name in PRESETS}
    sizes[None] = floats
    return min(sizes, key=lambda name: abs(sizes[name] - size))
