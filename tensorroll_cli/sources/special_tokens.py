"""Which tokens begin, end and pad a text, and the chat templates: scattered over many files."""

from dataclasses import dataclass

from ..runtime.documents import ExternalDocument, is_present, parse, read_text
from .checkpoint import Checkpoint
from .side_files import TEMPLATES
from .tokenizer.vocabulary import Tokenizer


@dataclass(frozen=True)
class SpecialTokens:
    ids: dict[str, int]
    """By role: bos, eos, unk, pad."""
    stops: tuple[int, ...]
    """All that end a text, with EOS first."""
    before: tuple[int, ...]
    """What the tokenizer puts before every text. BOS is the first."""
    after: tuple[int, ...]

    @property
    def add_bos(self) -> bool:
        return bool(self.before)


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
    return parse(_Settings, checkpoint.side_file(name), checkpoint.path_of(name))


def special_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> SpecialTokens:
    """The tokenizer's own files speak first. An id that names no token, such as -1, is passed over."""
    settings = [_settings(checkpoint, name) for name in ("tokenizer_config.json", "special_tokens_map.json")]
    configs = [
        parse(_Ids, checkpoint.config, checkpoint.folder / "config.json"),
        *(
            parse(_Ids, checkpoint.side_file(name), checkpoint.path_of(name))
            for name in ("config.json", "generation_config.json")
        ),
    ]
    id_of = {text: id for id, text in tokenizer.tokens.items()}

    def named(role: str) -> list[int]:
        tokens = (getattr(file, f"{role}_token") for file in settings)
        texts = [token.content if isinstance(token, _Token) else token for token in tokens]
        ids = [id_of[text] for text in texts if text in id_of] or [tokenizer.ids.get(role, -1)]
        for given in (getattr(config, f"{role}_token_id") for config in configs):
            ids += given if isinstance(given, tuple) else [given]
        return [id for id in dict.fromkeys(ids) if id in tokenizer.tokens]

    ids = {role: named(role)[0] for role in ("bos", "eos", "unk", "pad") if named(role)}
    if tokenizer.wrapping is None:
        add_bos = "bos" in tokenizer.ids if settings[0].add_bos_token is None else settings[0].add_bos_token
        before = named("bos")[: int(add_bos)]
        after = named("eos")[: int(bool(settings[0].add_eos_token))]
    else:
        before, after = ([id_of[text] for text in texts if text in id_of] for texts in tokenizer.wrapping)
    stops = (*named("eos")[:1], *sorted(named("eos")[1:]))
    return SpecialTokens(ids | ({"bos": before[0]} if before else {}), stops, tuple(before), tuple(after))


def chat_templates(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, str]:
    """By name; the usual one is `default`."""
    implied = {"default": tokenizer.template} if tokenizer.template else {}
    return implied | _written_templates(checkpoint)


def _written_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """As in transformers, a file of its own overrides the config."""
    files = {"default": checkpoint.path_of("chat_template.jinja")}
    files |= {path.stem: path for path in checkpoint.side_paths().values() if path.match(f"{TEMPLATES}/[!.]*.jinja")}
    texts = {name: read_text(path) for name, path in files.items() if is_present(path)}
    in_files = {name: text for name, text in texts.items() if text.strip()}
    if "default" in in_files:
        return in_files
    for name in ("tokenizer_config.json", "chat_template.json"):
        stated = _settings(checkpoint, name).chat_template
        if stated and isinstance(stated, str):
            return {"default": stated} | in_files
        if stated and isinstance(stated, tuple):
            return {entry.name: entry.template for entry in stated} | in_files
    return in_files
