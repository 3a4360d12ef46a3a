"""What `eval` measures on, and what it reports."""

import inspect
from importlib import import_module
from typing import Literal

from ..runtime.documents import Document

SEQUENCES, LENGTH = 16, 512
DEFAULT_TEXT = "Python's reference manual and standard library"


def default_text(characters: int = 5 * SEQUENCES * LENGTH) -> str:
    """Prose and code that come with Python, in equal parts. Calibration's own text is written by the model."""
    topics = import_module("pydoc_data.topics").topics
    prose = "".join(topics[name] for name in ("objects", "execmodel", "types"))
    code = "".join(inspect.getsource(import_module(name))[-characters // 4 :] for name in ("bdb", "configparser"))
    return prose[: characters // 2] + code


class Score(Document):
    """A figure is absent where the model's output is not finite."""

    path: str
    bytes: int
    kl: float | None = None
    kl_standard_error: float | None = None
    kl_99th_percentile: float | None = None
    top_token_agreement: float
    perplexity: float | None = None


class Evaluation(Document):
    evaluation_version: Literal[1] = 1
    against: str
    text: str
    tokens: int
    """How many were scored."""
    tokens_sha256: str
    device: str
    runtime: str | None = None
    """The program that ran the models, if that was not tensorroll itself."""
    perplexity: float
    """The source's."""
    artifacts: tuple[Score, ...]
