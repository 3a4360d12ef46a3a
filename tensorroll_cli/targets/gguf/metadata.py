"""The keys of a GGUF file's header: made from a checkpoint's config and tokenizer, or carried over from a GGUF."""

import math
import re
import struct
from operator import attrgetter

from ...models.language import LanguageModel
from ...runtime.errors import InputError
from ...sources.card import is_commit, is_stated
from ...sources.gguf.checkpoint import GgufCheckpoint
from ...sources.gguf.header import NUMBERS, Value, encode_metadata, encode_strings
from ...sources.location import Source
from ...sources.private import without_private
from .. import origins
from ..target import TargetOptions
from .description import description
from .overrides import overridden
from .usage import usage_metadata
from .vocabulary import loadable_name, vocabulary_metadata

_OURS: dict[str, Value] = {"general.quantized_by": "tensorroll", "general.quantization_version": 2}
_OF_THE_ENCODING = re.compile(
    r"general\.(alignment|file_type|quantization_version|quantized_by)|(split|quantize)\..*|tensorroll\.\w+_sha256"
)
_OF_THE_IDENTITY = [f"general.{key}" for key in ("name", "basename", "finetune", "license", "license.name")]
"""A converter may have filled these with a commit's hash, or with the word for a card's empty field."""


def bare_entries() -> list[bytes]:
    return encode_metadata({"general.quantized_by": "tensorroll"})


def language_entries(language: LanguageModel, source: Source, options: TargetOptions) -> list[bytes]:
    if cause := language.family.refusal():
        remedy = "write compressed-tensors or a roll container instead"
        raise InputError(f"{language.checkpoint.folder / 'config.json'}: {cause}; {remedy}")
    usage = usage_metadata(language)
    name = language.family.architecture
    vocabulary = vocabulary_metadata(language, options)
    general: dict[str, Value | None] = {
        "general.architecture": name,
        "general.type": "model",
        "general.name": loadable_name(source.title, language.tokenizer),
        "general.license": source.facts.get("license"),
        **description(
            source, sum(math.prod(parameter.shape) for parameter in language.parameters if not parameter.twin)
        ),
        **_OURS,
        "tensorroll.source_revision": source.revision,
        origins.KEY: origins.describe(language.parameters, attrgetter("standard_name"), options.padded),
        f"{name}.vocab_size": language.embedding.shape[0],
    }
    metadata = (
        {key: value for key, value in general.items() if value}
        | {f"{name}.{key}": value for key, value in language.family.settings().items()}
        | usage
        | vocabulary
    )
    return encode_metadata(overridden(metadata, dict(options.metadata or ())))


def carried_entries(checkpoint: GgufCheckpoint, source: Source, options: TargetOptions) -> list[bytes]:
    """Byte for byte, so that each key keeps its type, and text that is not UTF-8 stays as it is."""
    header = checkpoint.header
    given = dict(options.metadata or ())
    given |= {"tokenizer.ggml.pre": f"str:{options.pre_tokenizer}"} if options.pre_tokenizer else {}
    kept = {key: value for key, value in header.metadata.items() if not _OF_THE_ENCODING.fullmatch(key)}
    for key in _OF_THE_IDENTITY:
        text = kept.get(key)
        if isinstance(text, str) and (is_commit(text) or not is_stated(text)):
            del kept[key]
    architecture = kept.get("general.architecture")
    remarks = {key: value for key, value in kept.items() if not key.startswith(("tokenizer.", f"{architecture}."))}
    for key, value in remarks.items():
        if isinstance(value, str | list) and without_private({key: value}) != {key: value}:
            del kept[key]
    restated = {"general.name": source.title} if "general.name" in header.metadata.keys() - kept.keys() else {}
    with checkpoint.files()[0].open("rb") as file:
        data = file.read(header.bytes)
    entries = {key: data[header.entries[key].start : header.entries[key].stop] for key in kept}
    for key, value in overridden(kept | restated | _OURS, given).items():
        if key in given or key not in entries:
            entries[key] = _in_its_type(key, value, entries.get(key))
    return list(entries.values())


def _in_its_type(key: str, value: Value, before: bytes | None) -> bytes:
    """llama.cpp refuses a number of another width than it expects."""
    at = len(encode_strings([key])) + 4
    code = NUMBERS.get(before[at - 4]) if before else None
    if not (before and code):
        return encode_metadata({key: value})[0]
    try:
        return before[:at] + struct.pack(f"<{code}", value)
    except struct.error as error:
        raise InputError(f"--metadata {key}: {value!r} does not fit the type that the source gives it") from error
