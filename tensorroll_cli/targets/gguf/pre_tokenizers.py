"""llama.cpp's names for the ways in which byte-level tokenizers split text."""

from ...runtime.errors import InputError
from ...runtime.observer import warn
from ...sources.tokenizer.vocabulary import GPT2_RULE, LLAMA3_RULE, QWEN2_RULE, Tokenizer

_QWEN35_RULE = QWEN2_RULE.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_DEEPSEEK3_RULES = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_rule(contractions: str, digits: str) -> str:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}{contractions}" for a, b in ("*+", "+*"))
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"))


# llama.cpp's name for each list of split rules; where it has two, the second takes whole words before merging.
_PRE_TOKENIZERS = {
    (GPT2_RULE,): ("gpt-2",),
    (r"\p{N}", GPT2_RULE): ("smollm",),
    (QWEN2_RULE,): ("qwen2",),
    (_QWEN35_RULE,): ("qwen35",),
    _DEEPSEEK3_RULES: ("deepseek-v3",),
    (LLAMA3_RULE,): ("dbrx", "llama-bpe"),
    (_cased_rule("", r"\p{N}"),): ("tekken",),
    (_cased_rule("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): ("gpt-4o",),
}


def pre_tokenizer_of(tokenizer: Tokenizer, override: str | None) -> str:
    known = [name for names in _PRE_TOKENIZERS.values() for name in names]
    if override:
        if override not in known:
            warn(f"--pre-tokenizer {override} is written unchecked; llama.cpp refuses a name that it does not know")
        return override
    if names := _PRE_TOKENIZERS.get(tokenizer.split_rules):
        return names[-1 if tokenizer.ignore_merges else 0]
    raise InputError(
        f"{tokenizer.file}: its way of splitting text is unknown ({' then '.join(tokenizer.split_rules) or 'none'}); "
        f"give llama.cpp's name for it with --pre-tokenizer, for example {', '.join(known)}"
    )
