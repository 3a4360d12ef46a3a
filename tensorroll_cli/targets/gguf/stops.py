"""Which keys make llama.cpp stop where the model does."""

from collections.abc import Sequence

from ...runtime.errors import some
from ...runtime.observer import warn

_ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|eot|>", "<|end|>", "<|end_of_turn|>")
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_GUESSED = {
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_utterance>", _DEEPSEEK_END),
}
"""Where no key names the end of a turn, llama.cpp takes any one of these."""
_ALWAYS_STOP = _GUESSED - {_DEEPSEEK_END}
_ALWAYS_STOP |= {"<|eom_id|>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"}


def stop_ids(stops: Sequence[int], tokens: Sequence[str], template: str) -> dict[str, int]:
    """By role. The first of `stops` is EOS, and needs no other unless llama.cpp would guess a wrong end of turn."""
    ends = [id for text in _ENDS_OF_TURN for id in stops if tokens[id] == text]
    written = [id for id in stops if tokens[id] in template or (id == stops[0] and "eos_token" in template)]
    found, guessed = {}, _GUESSED.intersection(tokens)
    for end in (*filter(written.__contains__, ends), *ends, *written)[:1]:
        if end != stops[0] or guessed - {tokens[end]}:
            found["eot"] = end
    if messages := [id for id in stops if tokens[id] == "<|eom_id|>"]:
        found["eom"] = messages[0]

    left = [id for id in stops[1:] if id not in found.values() and tokens[id] not in _ALWAYS_STOP]
    # llama.cpp also stops at the padding of fill-in-the-middle, and has no other use for it.
    free = [role for role in (*["eot"] * (not (ends or written)), "eom", "fim_pad") if role not in found]
    if lost := left[len(free) :]:
        names = some(tokens[id] for id in lost)
        warn(f"GGUF has no key left for these stop tokens, so llama.cpp will write on past them: {names}")
    return found | dict(zip(free, left, strict=False))
