"""Where weights come from: tensors in windows, with the config and the tokenizer beside them."""

from pathlib import Path

from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .location import locate
from .safetensors.checkpoint import SafetensorsCheckpoint

SOURCES: list[type[Checkpoint]] = [SafetensorsCheckpoint, GgufCheckpoint]
"""The first that claims a path reads it. What none claims goes to the first, which says what is wrong."""


def open_checkpoint(model: str | Path, revision: str | None = None) -> Checkpoint:
    location = locate(str(model), revision)
    return next((source for source in SOURCES if source.claims(location)), SOURCES[0])(location)
