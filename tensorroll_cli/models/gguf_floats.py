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
