"""The tokenizer, as GGUF keys."""

import re
from collections.abc import Mapping

from ...models.families.base import Family
from ...models.language import LanguageModel
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources.gguf.header import Value
from ...sources.special_tokens import chat_templates
from ...sources.tokenizer import TEKKEN
from ...sources.tokenizer.mistral_template import mistral_template
from ...sources.tokenizer.vocabulary import BPE, BYTE_LEVEL, SPACE, UNIGRAM, Tokenizer, TokenType
from ..target import TargetOptions
from .pre_tokenizers import pre_tokenizer_of
from .stops import stop_ids

_PHI3, _PHI3_TOKENS = re.compile(r"(?i)(phi)-?3"), {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_MISTRAL_SMALL_LAYERS = 40
_TEMPLATE_KEY, _ADD_BOS_KEY = "tokenizer.chat_template", "tokenizer.ggml.add_bos_token"


def loadable_name(name: str, tokenizer: Tokenizer) -> str:
    """If the name says Phi-3, llama.cpp demands four tokens, and strips the white space after the other special ones.

    So the name says it exactly where the tokenizer is like that.
    """
    others = {id for id in tokenizer.types if tokenizer.types[id] != TokenType.BYTE}
    others = {id for id in others if tokenizer.tokens[id] not in _PHI3_TOKENS}
    mostly_strips = 2 * len(others & tokenizer.strips_after) > len(others)
    if mostly_strips and _PHI3_TOKENS.issubset(tokenizer.tokens.values()):
        return name if _PHI3.search(name) else f"{name}-phi3"
    return _PHI3.sub(r"\1 3", name)


def vocabulary_metadata(language: LanguageModel, options: TargetOptions) -> dict[str, Value]:
    tokenizer = language.tokenizer
    pre_tokenizer = options.pre_tokenizer
    given = dict(options.metadata or ())
    for id in tokenizer.after_gaps[:1]:
        raise InputError(
            f"{language.checkpoint.folder}: its configs give {tokenizer.tokens[id]} the id {id}, but no token has "
            f"{id - 1}, so transformers gives it another; list the missing tokens in tokenizer_config.json, or save "
            "the tokenizer again with transformers' `save_pretrained`"
        )
    tokens, kinds = _listed(tokenizer, language.embedding.shape[0])
    keys: dict[str, Value] = {"tokens": tokens, "token_type": kinds}
    if tokenizer.algorithm == BYTE_LEVEL:
        if not tokenizer.merges:
            raise InputError(f"{tokenizer.file} has no merges, and llama.cpp loads no BPE vocabulary without them")
        keys |= {"model": "gpt2", "pre": pre_tokenizer_of(tokenizer, pre_tokenizer), "merges": tokenizer.merges}
    else:
        keys |= _by_characters(tokenizer, len(tokens), language.family, pre_tokenizer)
    if tokenizer.normalizer.nfc:
        keys["normalizer.nfc"] = True
    templates = chat_templates(language.checkpoint, tokenizer)
    if language.purpose.generates and "default" not in templates and _TEMPLATE_KEY not in given:
        templates |= _needed_template(language, keys.get("pre"))
    keys |= _special(language, tokens, templates.get("default", ""), given)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(templates)


def _needed_template(language: LanguageModel, pre_tokenizer: Value | None) -> dict[str, str]:
    """A model like Mistral's needs one: llama.cpp would put a bare name in its place, and give that as the prompt."""
    tokenizer = language.tokenizer
    has_tekken = language.checkpoint.path_of(TEKKEN).exists()
    like_mistral = pre_tokenizer == "tekken" and language.family.layers == _MISTRAL_SMALL_LAYERS
    if not (has_tekken or like_mistral):
        return {}
    template = None if has_tekken else mistral_template(None, {tokenizer.tokens[id] for id in tokenizer.types})
    if not template:
        raise InputError(
            f"{language.checkpoint.folder}: it has no chat template, and none is known for this kind of Mistral's "
            "tokenizer, so llama.cpp would garble every chat; put a chat_template.jinja beside the weights, or give "
            f'--metadata {_TEMPLATE_KEY}="$(cat chat_template.jinja)"'
        )
    return {"default": template}


def _listed(tokenizer: Tokenizer, rows: int) -> tuple[list[str], list[TokenType]]:
    """Rows that have no token are padded. llama.cpp aborts on a token that it finds twice, so the later one is kept."""
    tokens = [tokenizer.tokens.get(id) or f"[PAD{id}]" for id in range(rows)]
    kinds = [TokenType.NORMAL if id in tokenizer.tokens else TokenType.UNUSED for id in range(rows)]
    for id, kind in tokenizer.types.items():
        kinds[id] = kind
        if kind == TokenType.USER_DEFINED and tokenizer.algorithm != BYTE_LEVEL:
            tokens[id] = tokens[id].replace(SPACE, " ")  # These are matched against the raw text.
    if len(set(tokens)) < rows:
        kept = {tokens[id]: id for id in sorted(range(rows), key=tokenizer.tokens.__contains__)}
        for id in (id for id in range(rows) if kept[tokens[id]] != id):
            tokens[id] = f"[PAD{id}, as {kept[tokens[id]]} has its text]"
            kinds[id] = TokenType.UNUSED
    return tokens, kinds


def _by_characters(tokenizer: Tokenizer, rows: int, family: Family, pre_tokenizer: str | None) -> dict[str, Value]:
    """llama.cpp has BPE, as `llama`, only with tokens for bytes; and Unigram, as `t5`, only without."""
    name, algorithm, normalizer = tokenizer.file, tokenizer.algorithm, tokenizer.normalizer
    if algorithm not in (BPE, UNIGRAM):
        raise InputError(
            f"{name}: its algorithm is {algorithm}, which GGUF cannot hold for this model; "
            "write compressed-tensors or a roll container instead"
        )
    if pre_tokenizer not in (None, "default"):
        raise InputError(f"{name} is a SentencePiece tokenizer, which has no pre-tokenizer; leave it out")
    known = {*tokenizer.tokens.values()} if TokenType.BYTE in tokenizer.types.values() else ()
    has_bytes = all(f"<0x{byte:02X}>" in known or (byte < 128 and chr(byte) in known) for byte in range(256))
    lacking = list(dict.fromkeys(normalizer.others))
    if has_bytes != (algorithm == BPE):
        lacking.append(f"{algorithm} {'with' if has_bytes else 'without'} byte fallback")
    if has_bytes and normalizer.table:
        lacking.append("Unicode normalization")
    if has_bytes and normalizer.joins_spaces:
        lacking.append("joining spaces")
    if lacking and not pre_tokenizer:
        raise InputError(
            f"{name}: llama.cpp has no {some(lacking)}, so it would give the model other tokens; write "
            "compressed-tensors or a roll container, or accept that with --pre-tokenizer default"
        )
    if lacking:
        warn(f"{name}: some text will get other tokens in llama.cpp, which lacks: {some(lacking)}")

    if family.llama_cpp_tokenizer and tokenizer.merges and has_bytes and not normalizer.space_prefix:
        return {"model": family.llama_cpp_tokenizer, "merges": tokenizer.merges, "add_space_prefix": False}
    scores = [tokenizer.scores.get(id, -1e9) for id in range(rows)]
    keys: dict[str, Value] = {"model": "llama" if has_bytes else "t5", "pre": "default", "scores": scores}
    keys["add_space_prefix"] = normalizer.space_prefix
    if not has_bytes:
        keys["remove_extra_whitespaces"] = normalizer.joins_spaces
        keys |= {"precompiled_charsmap": normalizer.table} if normalizer.table else {}
    return keys


def _special(language: LanguageModel, tokens: list[str], template: str, given: Mapping[str, str]) -> dict[str, Value]:
    special, generates = language.special_tokens, language.purpose.generates
    ids = dict(special.ids)
    before = special.before
    after = special.after
    if generates:
        if after:
            warn(f"the tokenizer ends every text with {tokens[after[0]]}, as for training; llama.cpp is told not to")
        ids = ids | stop_ids(language, tokens, template, given)
        after = ()
    if before[1:] or after[1:]:
        added = some(tokens[id] for id in (*before, *after))
        cause = f"{language.tokenizer.file} adds {added} to a text, and llama.cpp adds only one token at each end"
        if not generates:
            raise InputError(f"{cause}; write compressed-tensors or a roll container instead")
        if _ADD_BOS_KEY not in given:
            raise InputError(
                f"{cause}; give --metadata {_ADD_BOS_KEY}=false and start each prompt with them, as a chat template "
                "does, or write compressed-tensors or a roll container"
            )
    if after:
        ids["eos"] = after[0]
    spelling = {"unk": "unknown", "pad": "padding"}
    keys: dict[str, Value] = {f"{spelling.get(role, role)}_token_id": id for role, id in ids.items()}
    return keys | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _template_keys(named: Mapping[str, str]) -> dict[str, Value]:
    templates = {re.sub(r"\W", "_", name): text for name, text in named.items()}
    if len(templates) < len(named):
        raise InputError(f"the chat templates {some(named)} need names that differ in letters or digits; rename one")
    keys: dict[str, Value] = {}
    if default := templates.pop("default", None):
        keys["tokenizer.chat_template"] = default
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
