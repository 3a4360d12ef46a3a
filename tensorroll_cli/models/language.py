"""Which of a checkpoint's tensors are which parts of its language model."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ..runtime.documents import parse
from ..runtime.errors import InputError, some
from ..sources import Checkpoint, Tensor
from ..sources.config import language_config
from ..sources.gguf.header import Scalar
from ..sources.tensor import ARRAY_TYPES
from ..targets.model import Parameter, Place, Role
from .families import FAMILIES
from .families.base import Family, Part

BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")


@dataclass(frozen=True)
class LanguageModel:
    architecture: Family
    parameters: list[Parameter]
    constants: dict[str, tuple[float, ...]]
    settings: dict[str, Scalar]


def language_parameters(checkpoint: Checkpoint, target: str) -> LanguageModel:
    architecture = _architecture(checkpoint, target)
    try:
        constants, metadata = architecture.constants(), architecture.metadata()
    except ArithmeticError as error:
        raise InputError(f"{checkpoint.folder / 'config.json'}: a RoPE setting is out of range; correct it") from error
    settings = {
        f"{architecture.name}.{key}": value
        for key, value in metadata.items()
        if isinstance(value, Scalar) and key != "context_length"
    }
    return LanguageModel(architecture, _fill(architecture, checkpoint), constants, settings)


def model_type(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    first = classes[0] if isinstance(classes, list) and classes else ""
    name = str(config.get("model_type") or re.sub("ForCausalLM|LMHeadModel", "", str(first))).lower()
    return {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe"}.get(name, name)


def bare_name(name: str) -> str:
    """Without the prefixes that depend on which class saved the model, and with experts where torch has them."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"^((model|language_model|transformer|_orig_mod|module)\.)+", "", name)


def _architecture(checkpoint: Checkpoint, target: str) -> Family:
    config = language_config(checkpoint)
    if (name := model_type(config)) not in FAMILIES:
        raise InputError(
            f"{checkpoint.source.model}: the architecture {name!r} cannot be written as {target}; "
            f"supported: {', '.join(FAMILIES)}"
        )
    return parse(FAMILIES[name], config, checkpoint.folder / "config.json")


def unstacked(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Its tensors, with its views in place of those that they show."""
    wholes = {view.whole for view in checkpoint.views.values()}
    plain = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in wholes}
    return plain | {name: view.tensor for name, view in checkpoint.views.items()}


def _by_bare_name(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in unstacked(checkpoint).items():
        if (first := tensors.setdefault(bare_name(name), tensor)) is not tensor:
            raise InputError(f"{checkpoint.source.model}: {first.name} and {name} name the same weight; remove one")
    return tensors


def _fill(architecture: Family, checkpoint: Checkpoint) -> list[Parameter]:
    model, tensors = checkpoint.source.model, _by_bare_name(checkpoint)
    if any(".lora_" in name for name in tensors):
        raise InputError(f"{model} holds LoRA tensors; merge them (peft's `merge_and_unload`) and give the result")
    embedding, head = architecture.embedding(), architecture.head()
    if architecture.tie_word_embeddings and embedding.source not in tensors and head.source in tensors:
        tensors[embedding.source] = tensors.pop(head.source)
    if head.source not in tensors and embedding.source in tensors and not architecture.tie_word_embeddings:
        raise InputError(
            f"{model}: {head.source} is missing, and config.json does not tie it to the embedding; "
            'restore it, or set "tie_word_embeddings": true if the model is tied'
        )
    if architecture.layers > len(tensors):
        raise InputError(f"{model}: config.json has {architecture.layers} layers, more than there are tensors")
    if architecture.layers * architecture.experts > len(tensors):
        raise InputError(
            f"{model}: config.json has {architecture.experts} experts a layer, more than there are tensors for; "
            "is a shard missing?"
        )

    parts = [embedding, *architecture.body(), head]
    if missing := [part.source for part in parts if part.source not in tensors and not part.optional]:
        raise InputError(f"{model}: its config.json calls for {some(missing)}, which it lacks; is a shard missing?")
    _refuse_contradictions(model, architecture, tensors.keys() - {part.source for part in parts}, parts)
    vocabulary = tensors[embedding.source].shape[:1]
    twin = tensors[embedding.source].name
    parameters = [
        _parameter(part, tensors[part.source], vocabulary, twin if part is head else None)
        for part in parts
        if part.source in tensors
    ]
    by_name = {parameter.name: parameter for parameter in parameters}
    tied = head.name not in by_name or architecture.tie_word_embeddings
    return [_linked(parameter, by_name.get(_norm_before(parameter, tied)), checkpoint) for parameter in parameters]


def _linked(parameter: Parameter, norm: Parameter | None, checkpoint: Checkpoint) -> Parameter:
    if view := checkpoint.views.get(parameter.source.name):
        parameter = replace(parameter, within=Place(tensor=view.whole, slices=view.slices))
    return replace(parameter, gain=norm.source.name, gain_added=norm.added) if norm else parameter


def _norm_before(parameter: Parameter, tied: bool) -> str:
    if parameter.role in (Role.QUERY, Role.KEY, Role.VALUE, Role.QKV):
        return f"blk.{parameter.layer}.attn_norm.weight"
    if parameter.role in (Role.GATE, Role.UP):
        return f"blk.{parameter.layer}.ffn_norm.weight"
    return "output_norm.weight" if parameter.role == Role.HEAD or (parameter.role == Role.EMBEDDING and tied) else ""


def _refuse_contradictions(model: str, architecture: Family, unused: set[str], parts: list[Part]) -> None:
    """Other unused tensors can be dropped; without these the model would quietly be another one."""
    sources = {part.source for part in parts}
    next_layer = {
        f"{architecture.layers_source}.{architecture.layers}.{part.source}" for part in architecture.layer_parts()
    }
    if next_layer <= unused:
        raise InputError(
            f"{model}: it has more layers than the {architecture.layers} in config.json; correct the config"
        )
    if biases := sorted(name for name in unused if re.sub(r"\.bias$", ".weight", name) in sources):
        raise InputError(
            f"{model}: it has {some(biases)}, but config.json calls for no such bias; "
            "correct attention_bias or mlp_bias"
        )


def _parameter(part: Part, tensor: Tensor, vocabulary: tuple[int, ...], twin: str | None) -> Parameter:
    if tensor.dtype not in ARRAY_TYPES:
        remedy = f"give a checkpoint in {', '.join(ARRAY_TYPES)}, or in F8_E4M3 with {tensor.name}_scale_inv"
        raise InputError(f"{tensor.name}: its dtype is {tensor.dtype}; {remedy}")
    parameter = Parameter(
        part.name, tensor, part.role, part.layer, part.transposed, part.order, twin, standard_name=part.name
    )
    parameter = replace(parameter, added=part.added, expert=part.expert, together=part.name if part.expert else None)
    shape = (*vocabulary, *part.shape) if part.role in (Role.EMBEDDING, Role.HEAD) else part.shape
    if parameter.shape != shape:
        expected = list(shape[::-1] if part.transposed else shape)
        raise InputError(
            f"{tensor.name}: its shape is {list(tensor.shape)}, but config.json implies {expected}; "
            "use the config that belongs to these weights"
        )
    return parameter


def is_language_model(checkpoint: Checkpoint) -> bool:
    """Whether its config says that it is a causal language model, supported or not."""
    config = checkpoint.side_file("config.json")
    classes = str(config.get("architectures"))
    return model_type(config) in FAMILIES or "ForCausalLM" in classes or "LMHeadModel" in classes
