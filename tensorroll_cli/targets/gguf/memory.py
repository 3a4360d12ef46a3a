"""What llama.cpp allocates beside the weights, with its defaults: one sequence, an F16 cache and flash attention."""

import re

from ...models.architectures import architecture_named
from ...runtime.sizes import rounded
from ..artifact import Overhead
from .outline import Outline

USUAL_CONTEXT = 8192
_BATCH, _CELLS = 512, 256
"""Tokens computed at once, and what a cache's length is rounded up to."""
_SMALL_TENSORS = 256
"""Values for each token of a batch: positions, norms' sums and the like."""
_ATTENDS = re.compile(r"blk\.(\d{1,9})\.attn_(output|out)\.weight")
_RECURS = re.compile(r"blk\.(\d{1,9})\.(ssm_out|shortconv\.out_proj)\.weight")


def overhead(outline: Outline, context: int | None) -> Overhead:
    trained = outline.number("context_length") or None
    context = context or min(USUAL_CONTEXT, trained or USUAL_CONTEXT)
    cells = rounded(context, _CELLS)
    near = min(cells, rounded(outline.number("attention.sliding_window") + _BATCH, _CELLS))
    sliding = _sliding(outline)
    recurring = len(_layers_with(outline, _RECURS))
    widths = _cached_widths(outline)
    cache = sum(2 * width * (near if sliding[layer] else cells) for layer, width in widths.items())
    only_slides = bool(widths) and all(sliding[layer] for layer in widths)
    masked = near if only_slides else cells
    if any(sliding) and not only_slides:
        masked += near
    cache += 4 * recurring * _state(outline)
    return Overhead(context=context, trained=trained, cache=cache, compute=_compute(outline, masked))


def _layers_with(outline: Outline, rule: re.Pattern[str]) -> set[int]:
    matches = (rule.fullmatch(tensor.name) for tensor in outline.tensors)
    layers = {int(match[1]) for match in matches if match}
    return {layer for layer in layers if layer < outline.layers - outline.number("nextn_predict_layers")}


def _sliding(outline: Outline) -> list[bool]:
    """An architecture that is not known to slide is taken not to, which errs on the safe side."""
    key = "attention.sliding_window_pattern"
    windowed = bool(outline.number("attention.sliding_window"))
    if outline.is_by_layer(key):
        return [windowed and bool(slides) for slides in outline.by_layer(key)]
    usual_period = architecture_named(outline.architecture).sliding_period
    period = 1 if usual_period is None else outline.number(key, usual_period)
    return [windowed and (not period or layer % period < period - 1) for layer in range(outline.layers)]


def _cached_widths(outline: Outline) -> dict[int, int]:
    """The values that a token leaves in each layer that has a cache of its own."""
    heads = outline.by_layer("attention.head_count")
    sliding = _sliding(outline)
    widths = {}
    kv_heads = outline.by_layer("attention.head_count_kv") if "attention.head_count_kv" in outline.keys else heads
    usual_length = outline.number("embedding_length") // next(filter(None, heads), 1)
    sides = ("key",) if outline.number("attention.key_length_mla") else ("key", "value")
    for layer in _layers_with(outline, _ATTENDS):
        if layer < outline.layers - outline.number("attention.shared_kv_layers"):
            widths[layer] = 0
            for key in (f"attention.{side}_length" for side in sides):
                length = outline.number(key, usual_length)
                widths[layer] += kv_heads[layer] * (outline.number(f"{key}_swa", length) if sliding[layer] else length)
    return widths


def _state(outline: Outline) -> int:
    """The values that a recurrent layer keeps, whatever the context."""
    if taps := outline.number("shortconv.l_cache"):
        return outline.number("embedding_length") * (taps - 1)
    taps, inner, size, groups = (
        outline.number(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "state_size", "group_count")
    )
    return max(taps - 1, 0) * (inner + 2 * groups * size) + size * inner


def _compute(outline: Outline, masked: int) -> int:
    """The largest of three moments of a batch: making the masks, a layer's widest step, and the logits.

    The multiples are bounds on what llama.cpp b9222 reserves on a processor, for the shapes in benchmarks/budgets.py.
    """
    width = outline.number("embedding_length")
    used = outline.number("expert_used_count")
    rows = {tensor.name: tensor.shape[-2] for tensor in outline.tensors if len(tensor.shape) > 1}
    inner = {
        tensor.shape[-1] * (used if len(tensor.shape) == 3 else 1)
        for tensor in outline.tensors
        if "ffn_down" in tensor.name
    }
    queries = outline.number("attention.head_count") * outline.number("attention.key_length")
    inner |= {count for name, count in rows.items() if "shortconv.in_proj" in name}
    step = max(*inner, 2 * outline.number("ssm.inner_size"), queries) + used * width // 3
    tables = 3 * outline.layers * outline.number("embedding_length_per_layer_input")
    kept = tables and tables + masked  # Those tables outlive the masks, and lie above them.
    moments = (
        3 * masked // 2 + 2 * step + 7 * width,
        masked // 2 + 3 * step + 7 * width,
        rows.get("token_embd.weight", 0) + 2 * step + 6 * width,  # Earlier steps leave gaps below the logits.
    )
    return 4 * _BATCH * (max(moments) + kept + _SMALL_TENSORS)
