"""How the next token is chosen, as arguments of `generate`. What a request leaves out is the generation config's."""

from typing import Any

import torch
import transformers
from torch import Tensor

from .bodies import Body

_COLDEST = 1e-5
"""A lower temperature is greedy, as logits that are divided by it may overflow."""


def sampling(body: Body, defaults: Any) -> dict[str, object]:
    given = body.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
    temperature = given.get("temperature", defaults.temperature)
    is_cold = temperature is not None and temperature < _COLDEST
    if is_cold or not (given or defaults.do_sample):
        return {"do_sample": False}
    # Left to itself, transformers would keep only the 50 likeliest tokens.
    top_k = given.get("top_k", defaults.top_k) or 0
    return given | {"do_sample": True, "top_k": max(top_k, 0)}


def penalties(body: Body, prompt_length: int) -> dict[str, object]:
    def penalized(tokens: Tensor, logits: Tensor) -> Tensor:
        """OpenAI's two penalties count the reply's tokens, and not the prompt's."""
        counts = torch.bincount(tokens[0, prompt_length:], minlength=logits.shape[-1])
        return logits - body.frequency_penalty * counts - body.presence_penalty * (counts > 0)

    arguments = dict[str, object]()
    if body.frequency_penalty or body.presence_penalty:
        arguments["logits_processor"] = transformers.LogitsProcessorList([penalized])
    if repetition_penalty := body.repetition_penalty or body.repeat_penalty:
        arguments["repetition_penalty"] = repetition_penalty
    return arguments
