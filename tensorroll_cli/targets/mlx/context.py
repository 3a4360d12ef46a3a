"""For how long a text mlx-lm computes the source's model. The folder's config states no more."""

import math
from typing import NamedTuple

from ...models.families.base import Family
from ...models.families.llama import Llama
from ...models.families.phi import Phi3

_GAIN_TOLERANCE = 2.5e-4
"""Of attention's scores. It is half of what F16 rounds them by."""
_MOST_STEPS = 1024


class LongRope(NamedTuple):
    """mlx-lm has one set of factors, and takes the square of their gain to be log(context) / log(original)."""

    context: int
    original: int


def long_rope_of(family: Family) -> LongRope | None:
    """The longest context at which two whole numbers give the source's gain, if it has LongRoPE."""
    if not isinstance(family, Phi3) or family.rope.rope_type == "default":
        return None
    longest, original = family.unwindowed_context, family.original_max_position_embeddings
    if family.rope.short_factor != family.rope.long_factor:
        longest = min(longest, original)
    wanted = family.rope_gain**2
    for context in range(longest, max(longest // 4 - 1, 1), -1)[:_MOST_STEPS]:
        for base in original, max(round(context ** (1 / max(wanted, 1))), 2):
            if math.isclose(max(math.log(context, base), 1), wanted, rel_tol=_GAIN_TOLERANCE):
                return LongRope(context, base)
    return None


def context_of(family: Llama) -> int:
    stretched = long_rope_of(family)
    return stretched.context if stretched else family.unwindowed_context


def shortened(family: Family) -> str | None:
    """What to tell of a context that is shorter than the source's."""
    if not isinstance(family, Llama) or context_of(family) == family.max_position_embeddings:
        return None
    context = context_of(family)
    lacking = "a sliding window" if context == family.unwindowed_context else "part of LongRoPE"
    return (
        f"config.json states a context of {context:,} tokens, not {family.max_position_embeddings:,}, "
        f"as mlx-lm lacks {lacking} in this architecture"
    )
