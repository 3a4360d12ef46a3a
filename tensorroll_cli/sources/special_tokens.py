"""Which tokens begin, end and pad a text, and the chat templates: scattered over up to six files."""

from dataclasses import dataclass

from ..runtime.documents import ExternalDocument, is_present, parse, read_text
from .checkpoint import Checkpoint
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class SpecialTokens:
    ids: dict[str, int]
    """By role: bos, eos, unk, pad."""
    other_stops: tuple[int, ...]
    add_bos: bool
    add_eos: bool


class _Token(ExternalDocument):
    content: str


class _Template(ExternalDocument):
    name: str
    template: str


class _Settings(ExternalDocument):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | tuple[_Template, ...] | None = None


class _Ids(ExternalDocument):
    bos_token_id: int | tuple[int, ...] | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    unk_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | tuple[int, ...] | None = None


def _settings(checkpoint: Checkpoint, name: str) -> _Settings:
    return parse(_Settings, checkpoint.side_file(name), checkpoint.folder / name)


def special_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> SpecialTokens:
    """The tokenizer's own files speak first. An id that names no token, such as -1, is passed over."""
    settings = [_settings(checkpoint, name) for name in ("tokenizer_config.json", "special_tokens_map.json")]
    configs = [
        parse(_Ids, checkpoint.config, checkpoint.folder / "config.json"),
        parse(_Ids, checkpoint.side_file("generation_config.json"), checkpoint.folder / "generation_config.json"),
    ]
    id_of = {text: id for id, text in tokenizer.tokens.items()}

    def named(role: str) -> list[int]:
        tokens = (getattr(file, f"{role}_token") for file in settings)
        ids = [id_of.get(token.content if isinstance(token, _Token) else token, -1) for token in tokens]
        for given in (getattr(config, f"{role}_token_id") for config in configs):
            ids += given if isinstance(given, tuple) else [given]
        return [id for id in dict.fromkeys(ids) if id in tokenizer.tokens]

    ids = {role: found[0] for role in ("bos", "eos", "unk", "pad") if (found := named(role))}
    if tokenizer.wrapping is None:
        flag = settings[0].add_bos_token
        add_bos = tokenizer.file == "tokenizer.model" if flag is None else flag
        add_eos = bool(settings[0].add_eos_token)
    else:
        before, after = tokenizer.wrapping
        add_bos, add_eos = bool(before), bool(after)
        if before and before[0] in id_of:
            ids["bos"] = id_of[before[0]]
    return SpecialTokens(ids, tuple(sorted(named("eos")[1:])), add_bos, add_eos)


def chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """By name; the usual one is `default`. As in transformers, a file of its own overrides the config."""
    if is_present(path := checkpoint.folder / "chat_template.jinja") and (text := read_text(path)).strip():
        return {"default": text}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if found := _settings(checkpoint, name).chat_template:
            return {"default": found} if isinstance(found, str) else {one.name: one.template for one in found}
    return {}
