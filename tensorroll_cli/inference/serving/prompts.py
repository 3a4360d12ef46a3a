"""From a request to the tokens that the model reads."""

from typing import Any

from ...calibration.chat_template import ChatTemplate
from ...runtime.errors import InputError
from .bodies import Body, ChatBody
from .errors import RequestError


def template_of(name: str, tokenizer: Any) -> ChatTemplate:
    sources = tokenizer.chat_template or {}
    if isinstance(sources, str):
        sources = {"default": sources}
    tokens = {role.removesuffix("_token"): text for role, text in tokenizer.special_tokens_map.items()}
    return ChatTemplate(name, sources, tokens, remedy="send other messages, or a prompt to /v1/completions")


def prompts_of(body: Body, tokenizer: Any, template: ChatTemplate) -> list[list[int]]:
    """The tokens of each. A chat is one prompt."""
    if isinstance(body, ChatBody):
        try:
            text = template.prompt_of([message.for_template() for message in body.messages])
        except InputError as error:
            raise RequestError(str(error), param="messages") from error
        return [tokenizer.encode(text, add_special_tokens=False)]  # The template writes those.
    return [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts]
