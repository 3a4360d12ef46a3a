"""What llama.cpp knows of an architecture by its name alone, so that no key of a GGUF file says it."""

import re
from typing import NamedTuple

from .families import FAMILIES


class Architecture(NamedTuple):
    sliding_period: int | None = None
    """Where its attention slides: every so many layers one is full, unless a key says otherwise. With 0, none is."""
    spared: str | None = None
    """A pattern for the matrices that llama-quantize never encodes in this architecture."""

    def spares(self, name: str) -> bool:
        """Whether it is one of the small matrices that steer a whole layer, and so stays in floats."""
        return any(re.search(pattern, name) for pattern in (_ALWAYS_SPARED, self.spared) if pattern)


_ALWAYS_SPARED = r"altup|laurel|per_layer_model_proj|time_mix_([wvag]\d|decay_w\d)"
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"_clip\.|_res_query\.|\.loop_"
_WITHOUT_FAMILY = {
    "afmoe": Architecture(sliding_period=4),
    "cohere2": Architecture(sliding_period=4),
    "exaone-moe": Architecture(sliding_period=4),
    "exaone4": Architecture(sliding_period=4),
    "gemma2": Architecture(sliding_period=2),
    "gemma3n": Architecture(sliding_period=5),
    "lfm2": Architecture(sliding_period=0),
    "olmo2": Architecture(sliding_period=4),
    "plamo3": Architecture(sliding_period=8),
    "glm5-next": Architecture(
        spared=rf"{_INDEXER}|hc_|indexer_compressor_gate|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\."
    ),
    "inkling2": Architecture(spared=_INKLING),
    "inkling2_loop": Architecture(spared=_INKLING),
    "kimi-k31": Architecture(spared=_INDEXER),
    "limite": Architecture(spared=r"attn_(ve_)?gate\.|mudd_"),
    "metis16": Architecture(spared=r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"),
    "vllm-decision2": Architecture(spared=r"^decision\."),
    "xing4_0": Architecture(spared=r"hc_"),
}


def architecture_named(name: str) -> Architecture:
    """For a GGUF source and for a file that we write alike. An architecture that has a family is described there."""
    if name in _WITHOUT_FAMILY:
        return _WITHOUT_FAMILY[name]
    periods = (family.llama_cpp_period for family in FAMILIES.values() if family.name == name)
    return Architecture(sliding_period=next(periods, None))
