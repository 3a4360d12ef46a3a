"""The keys that say how a model is used: how it samples text, or how it pools its outputs."""

from typing import NoReturn

from ...models.language import LanguageModel
from ...runtime.errors import InputError, some
from ...sources.generation import sampling
from ...sources.gguf.header import Value
from ...sources.purpose import CLASSIFICATION

_POOLING = {"mean": 1, "cls": 2, "lasttoken": 3}
_RANK = 4
_SAMPLING_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def usage_metadata(language: LanguageModel) -> dict[str, Value]:
    if language.purpose.generates:
        return _sampling(language)
    keys = _attention(language) | (_classification(language) if language.purpose.task else _pooling(language))
    return {f"{language.family.architecture}.{key}": value for key, value in keys.items()}


def _refuse(language: LanguageModel, cause: str) -> NoReturn:
    raise InputError(f"{language.checkpoint.folder}: {cause}; write compressed-tensors or a roll container instead")


def _sampling(language: LanguageModel) -> dict[str, Value]:
    given = sampling(language.checkpoint)
    numbers = given.model_dump(exclude={"do_sample", "suppress_tokens", "stop_strings"}, exclude_none=True)
    if given.top_k is not None:
        numbers["top_k"] = max(given.top_k, 0)
    if given.do_sample is False:
        numbers["temperature"] = 0.0
    keys: dict[str, Value] = {
        f"general.sampling.{_SAMPLING_NAMES.get(key, key)}": number for key, number in numbers.items()
    }
    return keys | ({"tokenizer.ggml.suppress_tokens": given.suppress_tokens} if given.suppress_tokens else {})


def _attention(language: LanguageModel) -> dict[str, Value]:
    if language.purpose.causal:
        return {}
    if any(
        value and (key == "attention.sliding_window" or "ssm." in key)
        for key, value in language.family.settings().items()
    ):
        _refuse(language, "is_causal is false, but llama.cpp's sliding and recurrent layers only look back")
    return {"attention.causal": False}


def _pooling(language: LanguageModel) -> dict[str, Value]:
    purpose = language.purpose
    if not purpose.pooling:
        return {}
    if purpose.pooling[1:] or purpose.pooling[0] not in _POOLING:
        _refuse(language, f"it pools by {some(purpose.pooling)}, and llama.cpp only by one of {some(_POOLING)}")
    if purpose.after_pooling:
        _refuse(
            language, f"llama.cpp cannot run these of its sentence-transformers modules: {some(purpose.after_pooling)}"
        )
    if not purpose.pools_prompt and purpose.pooling != ("lasttoken",):
        _refuse(language, "include_prompt is false, but llama.cpp pools a prompt's tokens along with the text's")
    return {"pooling_type": _POOLING[purpose.pooling[0]]}


def _classification(language: LanguageModel) -> dict[str, Value]:
    purpose, name = language.purpose, language.family.architecture
    if purpose.task != CLASSIFICATION or not language.family.llama_cpp_classifies:
        _refuse(language, f"config.json gives it a head for {purpose.task}, which llama.cpp's {name} has no place for")
    if language.labels < 2 or purpose.problem_type not in (None, "single_label_classification"):
        _refuse(
            language, "llama.cpp takes the softmax of a classification head, which needs two or more exclusive labels"
        )
    labels = [purpose.labels.get(id, f"LABEL_{id}") for id in range(language.labels)]
    return {"pooling_type": _RANK, "classifier.output_labels": labels}
