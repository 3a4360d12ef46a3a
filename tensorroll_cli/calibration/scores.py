"""What `eval` reports."""

from typing import Literal

from ..runtime.documents import Document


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
    perplexity: float
    """The source's."""
    artifacts: tuple[Score, ...]
