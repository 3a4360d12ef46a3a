"""What `eval` measures on, and what it reports."""

import inspect
from abc import ABC, abstractmethod
from importlib import import_module
from pathlib import Path
from typing import Literal

from ..runtime.documents import Document
from ..runtime.needs import Needs
from ..targets.artifact import Artifact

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


class Scorer(ABC):
    """Compares artifacts with one source. It runs the source once, when the first of them is scored."""

    @property
    @abstractmethod
    def needs(self) -> Needs: ...

    @abstractmethod
    def check(self, artifact: Artifact) -> None:
        """Refuses one that it cannot score, as far as that shows before any weight is read."""

    @abstractmethod
    def score(self, artifact: Artifact, scratch: Path | None) -> Evaluation:
        """Any files of its own go in a folder within `scratch`, or within the system's."""
