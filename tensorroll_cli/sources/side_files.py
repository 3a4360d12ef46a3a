"""Which files beside the weights belong to a model. Names are relative to its folder."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime.documents import is_present, load_json, read_bytes, read_json, read_text
from ..runtime.errors import InputError
from ..runtime.observer import warn
from .file_type import AGAIN
from .private import without_private
from .safetensors.shards import INDEX

TEMPLATES = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
_OF_THE_TOKENIZER = re.compile(
    r"chat_template\.(jinja|json)|(added_tokens|special_tokens_map|tekken|tokenizer|tokenizer_config|vocab)\.json"
    r"|(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model|(merges|vocab|dict)\.txt|bpe\.codes"
    r"|(normalizer|emoji|byte_maps|(entity|target)_vocab|vocab-(src|tgt)|word_(shape|pronunciation))\.json"
    r"|[\w-]+\.(tiktoken|spm|tokenizer)"
    rf"|{TEMPLATES}/[\w-][^/\\]*\.jinja"
)
LEGAL = re.compile(r"(?i:licen[cs]e|notice|use_policy)([._-][\w.-]*)?")
_COMPANION = re.compile(
    rf"{LEGAL.pattern}|{_OF_THE_TOKENIZER.pattern}|(modules|config_sentence_transformers)\.json"
    r"|(generation|processor|(video_)?preprocessor|sentence_bert)_config\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"  # The modules of sentence-transformers.
)
_OF_THE_SOURCE = ("quantization_config", "transformers_weights")
_VOCABULARY = re.compile(r"(tokenizer|tekken|byte_maps|vocab(-src)?)\.(json|txt)|.+\.(model|tiktoken|spm|tokenizer)")
_SETTINGS = re.compile(r"(.+[/_])?config(_\w+)?\.json|(modules|special_tokens_map|chat_template)\.json")
"""The other JSON files are tables of words, where any key and any value may be a token."""
_WITHOUT_VOCABULARY = ("ByT5", "Canine", "Dia", "Perceiver")
"""transformers' tokenizers that read bytes or characters."""
_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype html|html[ >]\s*(<head|lang))")
_CODE = re.compile(r"\w+\.py")
_NAMING_CODE = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")


def is_side_file(name: str) -> bool:
    return name in (INDEX, "README.md", "adapter_config.json", "config.json") or bool(_COMPANION.fullmatch(name))


def is_small_file(name: str) -> bool:
    """Whether `Checkpoint.small_files` may give it."""
    return name == "config.json" or bool(_COMPANION.fullmatch(name)) or is_code(name)


def is_loaded_with_weights(name: str) -> bool:
    """Whether a runtime would take it as part of a model that is written into its folder."""
    if LEGAL.fullmatch(name):
        return False
    is_weights = name.endswith(".safetensors") and "/" not in name
    return is_weights or name in (INDEX, "config.json", "adapter_config.json") or bool(_COMPANION.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    return bool(_OF_THE_TOKENIZER.fullmatch(name))


def is_code(name: str) -> bool:
    return bool(_CODE.fullmatch(name))


def names_in(folder: Path) -> list[str]:
    """The names of its files, and of those in the subfolders that may hold side files. A broken link counts."""
    inner = (path for pattern in (TEMPLATES, "[0-9]*_*") for path in folder.glob(f"{pattern}/*"))
    return sorted(path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *inner) if not path.is_dir())


def named_code(folder: Path) -> list[str]:
    """The files that an `auto_map` names, unless it looks for them in another repository."""
    class_names: list[object] = []
    for name in _NAMING_CODE:
        with suppress(InputError):  # Whoever reads the file says what is wrong with it.
            auto_map = read_json(folder / name).get("auto_map")
            for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
                class_names += entry if isinstance(entry, list) else [entry]
    local = (re.fullmatch(r"(\w+)\.\w+", str(class_name)) for class_name in class_names)
    return [f"{match[1]}.py" for match in local if match]


def _code(folder: Path) -> Iterator[str]:
    """Those files and what they import from beside them. They are searched as text, and never run."""
    wanted = list(dict.fromkeys(named_code(folder)))
    for name in wanted:  # The list grows.
        if not is_present(folder / name):
            warn(f"{folder / name} is missing, and auto_map needs it; the output loads only without trust_remote_code")
            continue
        yield name
        text = read_bytes(folder / name).decode(errors="replace")
        modules = re.findall(r"(?m)^\s*from\s+\.(\w+)\s+import", text)
        for listed in re.findall(r"(?m)^\s*from\s+\.\s+import\s+(\([^)]*|.*)", text):
            modules += [word for word in re.findall(r"\w+", listed) if is_present(folder / f"{word}.py")]
        wanted += [f"{module}.py" for module in dict.fromkeys(modules) if f"{module}.py" not in wanted]


def companions(folder: Path, paths: Mapping[str, Path], *, needs_tokenizer: bool = False) -> dict[str, bytes]:
    """Those that a quantized model takes along. Refuses one that is damaged, and a tokenizer that is not all there."""
    names = sorted({*filter(_COMPANION.fullmatch, paths), *_code(folder)})
    files = {name: _carried(name, paths[name]) for name in names}
    if not any(map(_VOCABULARY.fullmatch, files)) and _needs_vocabulary(paths, needs_tokenizer):
        raise InputError(
            f"{folder / 'tokenizer.json'}: it is missing, and no other file holds the tokenizer's vocabulary; "
            "copy it from the model's source"
        )
    return files


def _needs_vocabulary(paths: Mapping[str, Path], needs_tokenizer: bool) -> bool:
    if "tokenizer_config.json" not in paths:
        return needs_tokenizer
    tokenizer_class = str(read_json(paths["tokenizer_config.json"]).get("tokenizer_class"))
    return tokenizer_class.removesuffix("Tokenizer") not in _WITHOUT_VOCABULARY


def _carried(name: str, path: Path) -> bytes:
    data = read_bytes(path)
    if not data and (_VOCABULARY.fullmatch(name) or name.endswith((".json", ".jinja"))):
        raise InputError(f"{path}: the file is empty; {AGAIN}")
    if _WEB_PAGE.match(data) and not LEGAL.fullmatch(name):
        raise InputError(f"{path}: it is a web page, not the file itself; {AGAIN}")
    if name.endswith(".jinja"):
        read_text(path)
    elif name.endswith((".model", ".spm")) and data.startswith(b"\n"):  # Others of this name are tiktoken's text.
        _check_sentencepiece(path, data)
    elif name.endswith(".json"):
        data = data.removeprefix(BOM_UTF8)  # transformers refuses one.
        try:
            content = load_json(data.decode(), path)
        except ValueError as error:
            raise InputError(f"{path}: not valid JSON: {error}; {AGAIN}") from error
        _check_content(name, path, content)
    return cleaned(name, data)


def _check_content(name: str, path: Path, content: object) -> None:
    """A failed download may leave valid JSON, such as the server's answer."""
    if isinstance(content, dict) and list(content) == ["error"] and isinstance(content["error"], str):
        raise InputError(f"{path}: it is a server's error message, not the file itself; {AGAIN}")
    if name.endswith("config.json") and not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object, in braces; {AGAIN}")
    if name == "tokenizer.json" and not (isinstance(content, dict) and content.get("model")):
        raise InputError(f"{path}: it has no `model`, and so no vocabulary; {AGAIN}")


def cleaned(name: str, data: bytes) -> bytes:
    """A side file without what is private. If it holds nothing of the kind, its bytes stay as they are."""
    if _SETTINGS.fullmatch(name):
        with suppress(ValueError):
            settings = load_json(data, name)
            public = without_private(settings)
            if public != settings:
                return json.dumps(public, indent=2).encode()
    return data


def _check_sentencepiece(path: Path, data: bytes) -> None:
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_proto=data)
    except RuntimeError as error:
        raise InputError(f"{path}: it is not a whole SentencePiece model; {AGAIN}") from error


def plain_config(config: Mapping[str, Any], path: Path) -> bytes:
    """For weights in floats, on any host. It is the file's own text, if that says the same."""

    def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in settings.items() if key not in _OF_THE_SOURCE}
        return {key: plain(value) if isinstance(value, dict) else value for key, value in kept.items()}

    wanted = without_private(plain(config))
    return (read_text(path) if wanted == read_json(path) else json.dumps(wanted, indent=2) + "\n").encode()
