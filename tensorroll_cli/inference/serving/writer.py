"""One request's text, from the model's own `generate`."""

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ...calibration.chat_template import ChatTemplate
from ...runtime.errors import InputError
from .bodies import Body, ChatBody
from .errors import RequestError
from .prompts import prompts_of
from .sampling import penalties, sampling
from .text import Decoder, StopFilter

_COMPLETION_TOKENS = 16
"""OpenAI's default for a completion. A chat's reply may fill the context."""
_UNSTATED_CONTEXT = 8192
_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True} | dict.fromkeys(
    ("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "cache_implementation", "max_time", "stop_strings")
)
"""Whatever the generation config says, tokens come one at a time, and only `Writer` ends them."""


class Piece(NamedTuple):
    choice: int
    """The number of the prompt that it answers."""
    text: str
    finish_reason: str | None = None
    """Only in a choice's last piece, which has no text."""


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


class Writer:
    """For one thread at a time."""

    def __init__(self, name: str, model: Any, tokenizer: Any, template: ChatTemplate) -> None:
        if model.config.is_encoder_decoder or not model.can_generate():
            raise InputError(
                f"{name}: only a causal language model can be served, and this is a {type(model).__name__}; "
                "run it with `tensorroll_cli.load_model`"
            )
        self.name = name
        self._model = model
        self._tokenizer = tokenizer
        self._template = template
        self._defaults = model.generation_config
        config = model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
        self._vocabulary = len(model.get_input_embeddings().weight)

    def write(self, body: Body, emit: Callable[[Piece], None], cancelled: Event) -> Usage:
        """The first piece is empty, and says that the request is accepted."""
        prompts = prompts_of(body, self._tokenizer, self._template)
        for prompt in prompts:
            self._check(prompt, "messages" if isinstance(body, ChatBody) else "prompt")
        limits = [self._token_limit(body, len(prompt)) for prompt in prompts]
        emit(Piece(0, ""))

        completion_tokens = 0
        with self._watching(cancelled), torch.random.fork_rng(devices=[]):
            torch.manual_seed(secrets.randbits(63) if body.seed is None else body.seed)
            for choice, prompt in enumerate(prompts):
                completion_tokens += self._write_choice(body, choice, prompt, limits[choice], emit)
        return Usage(sum(map(len, prompts)), completion_tokens)

    def _write_choice(
        self, body: Body, choice: int, prompt: list[int], limit: int, emit: Callable[[Piece], None]
    ) -> int:
        """Gives the number of tokens written."""
        stops = [*body.stop, *_listed(self._defaults.stop_strings)]
        end_tokens = self._end_tokens(stops)
        decoder = Decoder(self._tokenizer, [] if isinstance(body, ChatBody) else prompt)
        stop_filter = StopFilter(stops)

        def has_ended(tokens: Tensor, scores: object, **unused: object) -> Tensor:
            token = int(tokens[0, -1])
            if token not in end_tokens and (text := stop_filter.add(decoder.add(token))):
                emit(Piece(choice, text))
            return torch.tensor([stop_filter.stopped])

        inputs = torch.tensor([prompt])
        written = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=limit,
            eos_token_id=end_tokens or None,
            stopping_criteria=transformers.StoppingCriteriaList([has_ended]),
            return_dict_in_generate=False,
            **_ONE_SEQUENCE,
            **sampling(body, self._defaults),
            **penalties(body, len(prompt)),
        )[0, len(prompt) :]
        if rest := stop_filter.add(decoder.pending_text()) + stop_filter.held:
            emit(Piece(choice, rest))
        stopped = stop_filter.stopped or int(written[-1]) in end_tokens
        emit(Piece(choice, "", "stop" if stopped else "length"))
        return len(written)

    def _check(self, prompt: list[int], param: str) -> None:
        if not prompt:
            raise RequestError(f"{param}: it comes to no tokens; give some text", param=param)
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            message = f"{param}: it has a token that the model lacks; use those from 0 to {self._vocabulary - 1}"
            raise RequestError(message, param=param)
        if len(prompt) >= self.context:
            message = f"{param}: its {len(prompt):,} tokens leave no room in a context of {self.context:,}; shorten it"
            raise RequestError(message, param=param, code="context_length_exceeded")

    def _token_limit(self, body: Body, prompt_length: int) -> int:
        room = self.context - prompt_length
        if body.token_limit is None:
            usual = room if isinstance(body, ChatBody) else _COMPLETION_TOKENS
            return min(room, self._defaults.max_new_tokens or usual)
        if body.token_limit > room:
            raise RequestError(
                f"max_tokens: the prompt takes {prompt_length:,} tokens of a context of {self.context:,}; "
                f"ask for at most {room:,}, or shorten the prompt",
                param="max_tokens",
                code="context_length_exceeded",
            )
        return body.token_limit

    def _end_tokens(self, stops: list[str]) -> list[int]:
        """Special tokens have no text, so a stop string that spells one is matched as a token."""
        added = self._tokenizer.added_tokens_decoder
        spelt = [number for number, token in added.items() if token.special and token.content in stops]
        return sorted({*_listed(self._defaults.eos_token_id), *_listed(self._tokenizer.eos_token_id), *spelt})

    @contextmanager
    def _watching(self, cancelled: Event) -> Iterator[None]:
        """It looks before each block, so that even the reading of a long prompt can be stopped."""

        def check(module: object, inputs: object) -> None:
            if cancelled.is_set():
                raise CancelledError

        with ExitStack() as hooks:
            for module in self._model.modules():
                if module is self._model or isinstance(module, transformers.GradientCheckpointingLayer):
                    hooks.enter_context(module.register_forward_pre_hook(check))
            yield


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
