"""The tokenizer, as GGUF keys."""

import re
from collections.abc import Mapping, Sequence

from ...models.language import LanguageModel
from ...runtime.errors import InputError
from ...runtime.observer import warn
from ...sources.checkpoint import Checkpoint
from ...sources.gguf.header import Value
from ...sources.special_tokens import chat_templates
from ...sources.tokenizer import GPT2_RULE, QWEN2_RULE, Tokenizer, TokenType

_LLAMA3_RULE = QWEN2_RULE.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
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
    (_LLAMA3_RULE,): ("dbrx", "llama-bpe"),
    (_cased_rule("", r"\p{N}"),): ("tekken",),
    (_cased_rule("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): ("gpt-4o",),
}


def _pre_tokenizer(tokenizer: Tokenizer, override: str | None) -> str:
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


def loadable_name(name: str, vocabulary: Mapping[str, Value]) -> str:
    """llama.cpp looks up four tokens in any model whose name says Phi-3, and fails to load it if one is missing."""
    tokens = vocabulary["tokenizer.ggml.tokens"]
    if isinstance(tokens, Sequence) and all(token in tokens for token in ("<unk>", "<s>", "</s>", "<|endoftext|>")):
        return name
    return re.sub(r"(?i)(phi)-?3", r"\1 3", name)


def vocabulary_metadata(language: LanguageModel, pre_tokenizer: str | None) -> dict[str, Value]:
    """Rows of the embedding that have no token are padded."""
    tokenizer, rows = language.tokenizer, language.embedding.shape[0]
    tokens = [tokenizer.tokens.get(id) or f"[PAD{id}]" for id in range(rows)]
    kinds = [TokenType.NORMAL if id in tokenizer.tokens else TokenType.UNUSED for id in range(rows)]
    for id, kind in tokenizer.types.items():
        kinds[id] = kind
        if kind == TokenType.USER_DEFINED and not tokenizer.byte_level:
            tokens[id] = tokens[id].replace("\u2581", " ")  # These are matched against the raw text.

    keys: dict[str, Value] = {"tokens": tokens, "token_type": kinds}
    if tokenizer.byte_level:
        if not tokenizer.merges:
            raise InputError(f"{tokenizer.file} has no merges, and llama.cpp loads no BPE vocabulary without them")
        keys |= {"model": "gpt2", "pre": _pre_tokenizer(tokenizer, pre_tokenizer), "merges": tokenizer.merges}
    elif pre_tokenizer:
        raise InputError(f"{tokenizer.file} is a SentencePiece tokenizer, which has no pre-tokenizer; leave it out")
    elif language.family.name == "gemma4" and tokenizer.merges:
        keys |= {"model": "gemma4", "merges": tokenizer.merges, "add_space_prefix": False}
    else:
        scores = [tokenizer.scores.get(id, -1e9) for id in range(rows)]
        keys |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": tokenizer.space_prefix}

    special = language.special_tokens
    spelling = {"unk": "unknown", "pad": "padding"}
    ids = {**special.ids, **dict(zip(("eot", "eom"), special.other_stops, strict=False))}
    keys |= {f"{spelling.get(role, role)}_token_id": id for role, id in ids.items()}
    keys |= {"add_bos_token": special.add_bos, "add_eos_token": special.add_eos}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(language.checkpoint)


def _template_keys(checkpoint: Checkpoint) -> dict[str, Value]:
    templates = {re.sub(r"\W", "_", name): text for name, text in chat_templates(checkpoint).items()}
    keys: dict[str, Value] = {}
    if default := templates.pop("default", None):
        keys["tokenizer.chat_template"] = default
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
