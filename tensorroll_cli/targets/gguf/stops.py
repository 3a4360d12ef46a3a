"""Which keys make llama.cpp stop where the model does."""

from collections.abc import Mapping, Sequence

from ...models.language import LanguageModel
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources.generation import sampling

_ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|eot|>", "<|end|>", "<|end_of_turn|>")
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_GUESSED = {
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_utterance>", _DEEPSEEK_END),
}
"""Where no key names the end of a turn, llama.cpp takes any one of these."""
_ALWAYS_STOP = _GUESSED - {_DEEPSEEK_END}
_ALWAYS_STOP |= {"<|eom_id|>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"}
_ENDS_OF_TEXT = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
_INFILL_ROLES = {
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>"},
}
"""llama.cpp also stops at the tokens with these roles. It needs them for filling in code, if there are such tokens."""
_INFILL_PREFIXES = {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "\u2581<PRE>", "<|code_prefix|>"}
_INFILL_PREFIXES |= {"<|prefix|>", "<\uff5cfim\u2581begin\uff5c>"}
_EOS_KEY = "tokenizer.ggml.eos_token_id"


def stop_ids(language: LanguageModel, tokens: Sequence[str], template: str, given: Mapping[str, str]) -> dict[str, int]:
    """By role. `given` are the keys of --metadata."""
    stops = list(language.special_tokens.stops) or _stand_ins(language, tokens)[:1]
    stops = list(dict.fromkeys([*stops, *_stop_strings(language)]))
    if not stops:
        if _EOS_KEY in given:
            return {}
        raise InputError(
            f"{language.checkpoint.folder}: no file names a token that ends the text, so llama.cpp would stop at an "
            f"ordinary one; set eos_token_id in config.json, or give --metadata {_EOS_KEY}=int:ID"
        )
    roles = {"eos": stops[0]} | _ends_of_turn(stops, tokens, template)
    left = [id for id in stops if id not in roles.values() and not _stops_by_spelling(tokens[id])]
    free = [role for role in _spare_roles(stops, tokens, template) if role not in roles]
    if lost := left[len(free) :]:
        names = some(tokens[id] for id in lost)
        raise InputError(
            f"{language.checkpoint.folder}: GGUF has no key left for the stop tokens {names}, "
            "so llama.cpp would write on past them; take those that the model never writes out of eos_token_id in "
            "generation_config.json, or write compressed-tensors or a roll container"
        )
    return roles | dict(zip(free, left, strict=False))


def _stand_ins(language: LanguageModel, tokens: Sequence[str]) -> list[int]:
    """For a model that names no stop token: those that are spelt as one, and then the rows that have no text."""
    spelt = [tokens.index(text) for text in _ENDS_OF_TEXT if text in tokens]
    return spelt + [id for id in reversed(range(len(tokens))) if id not in language.tokenizer.tokens]


def _stop_strings(language: LanguageModel) -> list[int]:
    """The ids of those that are special tokens. No runtime takes the others from a model's files."""
    given = sampling(language.checkpoint).stop_strings or ()
    texts = [given] if isinstance(given, str) else given
    special = {language.tokenizer.tokens[id]: id for id in language.tokenizer.types}
    if others := [text for text in texts if text not in special]:
        warn(f"generation_config.json suggests stop_strings, which llama.cpp takes with each request: {others}")
    return [special[text] for text in texts if text in special]


def _stops_by_spelling(token: str) -> bool:
    return token in _ALWAYS_STOP or any(token in spellings for spellings in _INFILL_ROLES.values())


def _turn_enders(stops: Sequence[int], tokens: Sequence[str], template: str) -> list[int]:
    """The likeliest first: one that is spelt as such, and that the chat template writes."""
    spelt = [id for text in _ENDS_OF_TURN for id in stops if tokens[id] == text]
    written = [id for id in stops if tokens[id] in template or (id == stops[0] and "eos_token" in template)]
    return [*filter(written.__contains__, spelt), *spelt, *written]


def _ends_of_turn(stops: Sequence[int], tokens: Sequence[str], template: str) -> dict[str, int]:
    """The first of `stops` is EOS, and needs no other role unless llama.cpp would guess a wrong end of turn."""
    roles = {}
    for end in _turn_enders(stops, tokens, template)[:1]:
        if end != stops[0] or _GUESSED.intersection(tokens) - {tokens[end]}:
            roles["eot"] = end
    if messages := [id for id in stops if tokens[id] == "<|eom_id|>"]:
        roles["eom"] = messages[0]
    return roles


def _spare_roles(stops: Sequence[int], tokens: Sequence[str], template: str) -> list[str]:
    """Those at whose tokens llama.cpp stops, and for which it has no other use in this model."""
    roles = [] if _turn_enders(stops, tokens, template) else ["eot"]
    roles += ["eom", "fim_pad"]
    if _INFILL_PREFIXES.isdisjoint(tokens):
        roles += [role for role, spellings in _INFILL_ROLES.items() if spellings.isdisjoint(tokens)]
    return roles
