"""The tensors of a GGUF file that have the shape of a matrix, and stay floats all the same."""

import re

_FLOATS = (
    # Operands of normalization and convolution. The projections around a convolution are plain matrices.
    r"norm(?!_ada_)|conv(\d|_dw|_base|_grp|\.weight)|sam\.(neck\.|net_)|\.patch_(embd|merger)",
    # Tables that are added, sliced or resized.
    r"pos(ition)?_embd|rel_pos|img_pos|\.pos_[hw]\.|rel_b|_ape\.|token_types|codebook|code_embd|^a\.gen\.wav\.quant\.",
    # Factors that are applied element by element, or transposed first.
    r"time_mix_first|lerp|bias|engram_gate|^mm\.input_projection",
    # Routers, where a small error changes a choice.
    r"gate_inp|router|indexer\.[kq]_proj",
)
READ_AS_FLOATS = re.compile("|".join(_FLOATS))
_SPARED = r"altup|laurel|per_layer_model_proj|time_mix_([wvag]\d|decay_w\d)"
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"_clip\.|_res_query\.|\.loop_"
_SPARED_IN = {
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "kimi-k31": _INDEXER,
    "glm5-next": rf"{_INDEXER}|hc_|indexer_compressor_gate|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\.",
    "xing4_0": r"hc_",
    "vllm-decision2": r"^decision\.",
}


def is_spared(name: str, architecture: str) -> bool:
    """Whether it is one of the small matrices that steer a whole layer, which llama-quantize never encodes."""
    return any(re.search(rule, name) for rule in (_SPARED, _SPARED_IN.get(architecture)) if rule)
