"""How a model's makers want it sampled: generation_config.json."""

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, field_validator

from ..runtime.documents import ExternalDocument, parse, within_32_bits
from .checkpoint import Checkpoint


class Sampling(ExternalDocument):
    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: NonNegativeFloat | None = None
    min_p: NonNegativeFloat | None = None
    repetition_penalty: NonNegativeFloat | None = Field(
        None, validation_alias=AliasChoices("penalty_repeat", "repetition_penalty")
    )
    suppress_tokens: tuple[NonNegativeInt, ...] | None = None
    stop_strings: str | tuple[str, ...] | None = None
    # Only llama.cpp has these.
    xtc_probability: NonNegativeFloat | None = None
    xtc_threshold: NonNegativeFloat | None = None
    penalty_last_n: NonNegativeInt | None = None
    mirostat: NonNegativeInt | None = None
    mirostat_tau: NonNegativeFloat | None = None
    mirostat_eta: NonNegativeFloat | None = None

    _numbers = field_validator("*")(within_32_bits)


def sampling(checkpoint: Checkpoint) -> Sampling:
    name = "generation_config.json"
    return parse(Sampling, checkpoint.side_file(name), checkpoint.path_of(name))
