"""Which of a checkpoint's tensors are which parts of its language model."""

import math
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

from ..runtime.documents import parse
from ..runtime.errors import InputError, some
from ..sources.checkpoint import Checkpoint
from ..sources.gguf.checkpoint import GgufCheckpoint
from ..sources.purpose import CLASSIFICATION, purpose_of
from ..sources.special_tokens import SpecialTokens, special_tokens
from ..sources.tensor import ARRAY_TYPES, DTYPE_BITS, Tensor
from ..sources.tokenizer import read_tokenizer
from ..sources.tokenizer.vocabulary import Tokenizer, TokenType
from .bare import refuse_missing_config
from .description import Description
from .families import FAMILIES, model_type
from .families.base import Family, Settings
from .mlx_layout import refuse_mlx_layout
from .parameters import EMBEDDING, EXACT, HEAD, Parameter, Part, View
from .steps import shape_before

BUFFERS = re.compile(
    r".*\.(rotary_emb\.\w*(inv_freq|_cached)|attn\.(masked_)?bias|_extra_state"
    r"|(input|activation|k|v|kv)_scale)$"  # Of activations, which stay floats.
)
_CLASSIFIER = "score.weight"
_DRAFT_INPUT = "eh_proj.weight"
"""Only a layer that guesses further tokens has it."""


def family_of(checkpoint: Checkpoint) -> type[Family] | None:
    """For a vision model, that of its text."""
    config = checkpoint.side_file("config.json")
    text_config = config.get("text_config")
    return FAMILIES.get(model_type(config | text_config if isinstance(text_config, dict) else config))


def _configured_family(checkpoint: Checkpoint, purpose: str) -> Family:
    if isinstance(checkpoint, GgufCheckpoint):
        raise InputError(f"{checkpoint.path}: a GGUF file cannot be {purpose}; give its safetensors checkpoint")
    if not checkpoint.config:
        refuse_missing_config(checkpoint)
    name = model_type(checkpoint.config)
    if name not in FAMILIES:
        raise InputError(
            f"{checkpoint.source.model}: the architecture {name!r} cannot be {purpose}, which needs a causal "
            f"language model of these families: {', '.join(FAMILIES)}"
        )
    return parse(FAMILIES[name], checkpoint.config, checkpoint.folder / "config.json")


class LanguageModel(Description):
    """A checkpoint of a known family."""

    has_standard_names = runs_in_transformers = True

    @classmethod
    def applies_to(cls, checkpoint: Checkpoint) -> bool:
        return family_of(checkpoint) is not None

    @classmethod
    def of(cls, checkpoint: Checkpoint, purpose: str) -> Self:
        family = _configured_family(checkpoint, purpose)
        return cls(checkpoint, family, family.views(checkpoint.tensors))

    @classmethod
    def views_in(cls, checkpoint: Checkpoint) -> dict[str, View]:
        with suppress(InputError):  # A config that its family does not take has no views; `of` says why.
            return _configured_family(checkpoint, "read").views(checkpoint.tensors)
        return {}

    def __init__(self, checkpoint: Checkpoint, family: Family, views: dict[str, View]) -> None:
        self._runs = defaultdict[str, list[View]](list)
        for view in views.values():
            self._runs[view.within or ""].append(view)
        views = {view.tensor.name: view for view in self._runs.pop("", ())}
        self.checkpoint, self.family, self._views = checkpoint, family, views
        self.purpose = purpose_of(checkpoint)
        refuse_mlx_layout(checkpoint)
        if family.layers > len(checkpoint.tensors):
            model = checkpoint.source.model
            raise InputError(f"{model}: config.json has {family.layers} layers, more than there are tensors")
        try:
            self.constants = family.constants()
            _ = family.settings()
        except ArithmeticError as error:
            config = checkpoint.folder / "config.json"
            raise InputError(f"{config}: a RoPE setting is out of range; correct it") from error
        wholes = {view.whole for view in views.values()}
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in wholes}
        tensors |= {name: view.tensor for name, view in views.items()}
        self.parameters = self._fill(self._by_bare_name(tensors))
        self.labels = next((parameter.shape[0] for parameter in self.parameters if parameter.name == _CLASSIFIER), 0)
        """How many its classification head tells apart."""
        used = {parameter.source.name for parameter in self.parameters}
        cut = {views[name].whole for name in used & views.keys()}
        left = checkpoint.tensors | {name: view.tensor for name, view in views.items() if view.whole in cut}
        self.unused = {name: tensor for name, tensor in left.items() if name not in used and name not in cut}
        self.embedding = self.parameters[0]
        self.head = self.parameters[-1] if self.parameters[-1].role == HEAD else None

    @property
    def settings(self) -> Settings:
        """What, beside the tensors, decides its outputs."""
        name = self.family.architecture
        keys = self.family.settings()
        return {f"{name}.{key}": value for key, value in keys.items() if key != "context_length"}

    @cached_property
    def modules(self) -> list[Parameter]:
        """The parameters as transformers loads them: in the source's shapes, and whole where it takes no pieces."""
        by_source: dict[str, Parameter] = {}
        for parameter in self.parameters:
            if parameter.within and not parameter.within.module:
                whole = self.checkpoint.tensors[parameter.within.whole]
                role = parameter.role if len(whole.shape) == 2 else EXACT
                name = self.family.bare_name(whole.name)
                standard, gain = (name, None) if parameter.expert else (parameter.standard_name, parameter.gain)
                parameter = Parameter(name, standard, whole.shape, role, layer=parameter.layer, source=whole, gain=gain)
            by_source.setdefault(parameter.source.name, parameter.as_saved())
        return list(by_source.values())

    def split_runs(self, parameter: Parameter) -> list[Parameter]:
        """The matrices joined in it, such as a gate and an up, if the family has views of them; else itself."""
        bare_name = self.family.bare_name
        views = self._runs.get(parameter.source.name, ())
        return [
            replace(
                parameter,
                name=bare_name(view.tensor.name),
                shape=view.tensor.shape,
                runs=1,
                source=view.tensor,
                within=view,
            )
            for view in views
        ] or [parameter]

    @cached_property
    def draft_layers(self) -> tuple[str, ...]:
        """How the bare names begin in the layers that guess further tokens."""
        names = list(map(Family.bare_name, self.unused))
        layers = [name.removesuffix(_DRAFT_INPUT) for name in names if name.endswith(f".{_DRAFT_INPUT}")]
        return (*layers, "mtp.") if any(name.startswith("mtp.") for name in names) else tuple(layers)

    @cached_property
    def drafting(self) -> set[str]:
        """The unused tensors of those layers."""
        return {name for name in self.unused if Family.bare_name(name).startswith(self.draft_layers)}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Gemma 3's text-only models share the tokenizer of the others, but have no row for its last token."""
        rows = self.embedding.shape[0]
        tokenizer = read_tokenizer(self.checkpoint, rows)
        if tokenizer.tokens.get(rows) == "<image_soft_token>":
            del tokenizer.tokens[rows]
            tokenizer.types.pop(rows, None)
        if visible := self.family.visible_tokens:
            tokenizer.types.update(
                {id: TokenType.USER_DEFINED for id in tokenizer.types if tokenizer.tokens[id] in visible}
            )
        count = max(tokenizer.tokens, default=-1) + 1
        if count > rows:
            raise InputError(
                f"{tokenizer.file} has {count} tokens, but the embedding has only {rows} rows; "
                "use the tokenizer that belongs to these weights, or resize the embedding"
            )
        return tokenizer

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return special_tokens(self.checkpoint, self.tokenizer)

    def _by_bare_name(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        by_name: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            first = by_name.setdefault(self.family.bare_name(name), tensor)
            if first is not tensor:
                model = self.checkpoint.source.model
                raise InputError(f"{model}: {first.name} and {name} name the same weight; remove one")
        return by_name

    def _fill(self, tensors: dict[str, Tensor]) -> list[Parameter]:
        """The embedding comes first, and the head last, if there is one."""
        model, family = self.checkpoint.source.model, self.family
        if any(".lora_" in name for name in tensors):
            raise InputError(f"{model} holds LoRA tensors; merge them (peft's `merge_and_unload`) and give the result")
        embedding = family.embedding()
        head = family.head()
        # transformers ties a vision model's head by the top level of its config.
        ties = family.tie_word_embeddings or self.checkpoint.side_file("config.json").get("tie_word_embeddings") is True
        if ties and embedding.name not in tensors and head.name in tensors:
            tensors[embedding.name] = tensors.pop(head.name)
        if head.name not in tensors and embedding.name in tensors and not ties and self.purpose.generates:
            raise InputError(
                f"{model}: {head.name} is missing, and config.json does not tie it to the embedding; "
                'restore it, or set "tie_word_embeddings": true if the model is tied'
            )
        if (family.layers - family.dense_layers) * family.experts > len(tensors):
            raise InputError(
                f"{model}: config.json has {family.experts} experts a layer, more than there are tensors for; "
                "is a shard missing?"
            )

        parts = [embedding, *family.body(), *self._classifier(tensors)]
        if head.name in tensors:
            parts.append(head)
        if missing := [part.name for part in parts if part.name not in tensors]:
            raise InputError(f"{model}: its config.json calls for {some(missing)}, which it lacks; is a shard missing?")
        _refuse_contradictions(model, family, tensors.keys() - {part.name for part in parts}, parts)
        parameters = [self._parameter(part, tensors[part.name], tensors[embedding.name]) for part in parts]
        norms = {parameter.standard_name: parameter for parameter in parameters if not parameter.role.matrix}
        tied = head.name not in tensors or family.tie_word_embeddings

        def norm_before(part: Part) -> Parameter | None:
            last = part.role == HEAD or (part.role == EMBEDDING and tied)
            return norms.get("output_norm.weight" if last else f"blk.{part.layer}.{family.norm_before(part)}.weight")

        return [replace(parameter, gain=norm_before(parameter)) for parameter in parameters]

    def _classifier(self, tensors: dict[str, Tensor]) -> list[Part]:
        if self.purpose.task != CLASSIFICATION:
            return []
        labels = tensors[_CLASSIFIER].shape[:1] if _CLASSIFIER in tensors else ()
        return [Part(_CLASSIFIER, "cls.output.weight", (*labels, self.family.hidden_size))]

    def _parameter(self, part: Part, tensor: Tensor, embedding: Tensor) -> Parameter:
        within = self._views.get(tensor.name)
        if within and tensor.dtype not in DTYPE_BITS:  # Its blocks are in the standard spelling, and are only copied.
            part = replace(part, role=EXACT, steps=())
        elif tensor.dtype not in ARRAY_TYPES:
            remedy = f"give a checkpoint in {', '.join(ARRAY_TYPES)}, or in F8_E4M3 with {tensor.name}_scale_inv"
            raise InputError(f"{tensor.name}: its dtype is {tensor.dtype}; {remedy}")
        shape = (*embedding.shape[:1], *part.shape) if part.role in (EMBEDDING, HEAD) else part.shape
        expected = shape_before(part.steps, shape)
        if tensor.shape != expected:
            raise InputError(
                f"{tensor.name}: its shape is {list(tensor.shape)}, but config.json implies {list(expected)}; "
                "use the config that belongs to these weights"
            )
        twin = embedding.name if part.role == HEAD else None
        if math.prod(shape) != math.prod(tensor.shape):
            raise InputError(f"{tensor.name}: config.json cuts its values into unequal groups; correct the config")
        return Parameter(**vars(replace(part, shape=shape)), source=tensor, within=within, twin=twin)


def _refuse_contradictions(model: str, family: Family, unused: set[str], parts: list[Part]) -> None:
    """Other unused tensors can be dropped; without these the model would quietly be another one."""
    names = {part.name for part in parts}
    after = f"{family.layers_source}.{family.layers}."
    inner = [part for part in parts if part.layer is not None]
    counts = Counter(part.name.removeprefix(f"{family.layers_source}.{part.layer}.") for part in inner)
    in_all = {after + name for name, count in counts.items() if count == family.layers}
    if in_all <= unused and after + _DRAFT_INPUT not in unused:
        raise InputError(f"{model}: it has more layers than the {family.layers} in config.json; correct the config")
    if biases := sorted(name for name in unused if re.sub(r"\.bias$", ".weight", name) in names):
        raise InputError(
            f"{model}: it has {some(biases)}, but config.json calls for no such bias; "
            "correct attention_bias or mlp_bias"
        )
