"""Which tensor of the base each tensor of an adapter changes, and how."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ..checkpoint import Checkpoint
from ..location import Location
from ..tensor import Tensor
from .config import CONFIG, MERGE_IT, AdapterConfig
from .merging import AddedBias, LowRankUpdate, ReplacedRows, merged

_KEY = re.compile(
    r"(base_model\.model\.)?(?P<module>.+?)(\.(base_layer|modules_to_save|original_module|token_adapter))*\."
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?|\w+)"
)
_WRAPPERS = ("model", "transformer", "language_model")
"""Classes differ in how many of these lead to the same module."""
_EMBEDDING = re.compile(r"(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings)\.weight")
_HEAD = "lm_head.weight"
_CONV1D = ("gpt2", "openai-gpt", "imagegpt")
"""Their layers hold matrices as [inputs, outputs]. peft goes by the module, whatever `fan_in_fan_out` says."""
_TOKENS = "trainable_tokens_delta"


def _bare(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[next((at for at, part in enumerate(parts) if part not in _WRAPPERS), 0) :])


class Merge:
    def __init__(self, base: Checkpoint, adapter: Location, config: AdapterConfig, stored: Sequence[Tensor]) -> None:
        self._base, self._adapter, self._config = base, adapter, config
        self.tensors, self._names = dict(base.tensors), {_bare(name): name for name in base.tensors}
        self.embedding = next((own for name, own in self._names.items() if _EMBEDDING.fullmatch(name)), None)
        self._head = self._names.setdefault(_HEAD, _HEAD)
        self._tied = self.embedding if base.config.get("tie_word_embeddings", self._head not in self.tensors) else None
        modules, own = defaultdict[str, dict[str, Tensor]](dict), dict[str, Tensor]()
        for tensor in stored:
            if not ((key := _KEY.fullmatch(tensor.name)) and tensor.numeric):
                self._refuse_unknown([tensor.name])
            if ".original_module." in tensor.name:
                self._replace(f"{key['module']}.{key['part']}", tensor)
            else:
                modules[key["module"]][key["part"].removesuffix(".weight")] = tensor
        settings = config.ranks_and_scales(list(modules), adapter.folder / CONFIG)
        for module, parts in modules.items():
            for part in [part for part in parts if not part.startswith("lora_") and part != _TOKENS]:
                tensor = parts.pop(part)
                if config.copies(module) and (name := self._names.get(_bare(f"{module}.{part}"))) in self._ends:
                    own[name] = replace(tensor, name=name)
                else:
                    self._replace(f"{module}.{part}", tensor)
        for module, parts in modules.items():
            if parts:
                self._update(module, parts, *settings[module])
        self.untied = bool(own) and not (config.ensure_weight_tying and self._tied in own)
        """Whether a head that was the embedding no longer is."""
        if self._tied:
            shared = own[self._tied] if own and not self.untied else self.tensors[self._tied]
            ends = self._ends if self.untied or self._head in self.tensors else [self._tied]
            self.tensors |= {name: replace(own.get(name, shared), name=name) for name in ends}

    @property
    def _ends(self) -> list[str]:
        return [self._tied, self._head] if self._tied else []

    def _refuse(self, cause: str) -> NoReturn:
        base = self._config.base_model_name_or_path
        raise InputError(
            f"{self._adapter.source.model} does not fit {self._base.source.model}: {cause}; "
            f"give the model that it was trained on{f', which it names as {base}' * bool(base)}"
        )

    def _refuse_unknown(self, names: Sequence[str]) -> NoReturn:
        raise InputError(f"{self._adapter.source.model}: {some(names)} is no part of a plain LoRA adapter; {MERGE_IT}")

    def _changed_by(self, name: str) -> Tensor:
        found = name if name in self.tensors else self._names.get(_bare(name), name)
        if not ((tensor := self.tensors.get(self._tied or "" if found in self._ends else found)) and tensor.numeric):
            self._refuse(f"it changes {name}, which the model lacks")
        return tensor

    def _replace(self, name: str, tensor: Tensor) -> None:
        if _bare(name).startswith(("score.", "classifier.")) and _bare(name) not in self._names:
            raise InputError(f"{self._adapter.source.model}: it adds the classification head {name}; {MERGE_IT}")
        base = self._changed_by(name)
        by_token = int(base.name in (self.embedding, self._head))
        if tensor.shape[by_token:] != base.shape[by_token:]:
            self._refuse(f"its {name} has the shape {list(tensor.shape)}, not {list(base.shape)}")
        self.tensors[base.name] = replace(tensor, name=base.name)

    def _update(self, module: str, parts: dict[str, Tensor], rank: int, scale: float) -> None:
        base = self._changed_by(f"{module}.weight")
        if rows := parts.pop(_TOKENS, None):
            places = self._config.trained_tokens(module)
            if rows.shape != (len(places), base.shape[-1]) or not all(0 <= one < base.shape[0] for one in places):
                self._refuse(f"its trainable_token_indices do not suit {module}, of the shape {list(base.shape)}")
            self.tensors[base.name] = merged(ReplacedRows(base, rows, places))
        if parts:
            self._add_product(module, self.tensors[base.name], parts, rank, scale)

    def _add_product(self, module: str, base: Tensor, parts: Mapping[str, Tensor], rank: int, scale: float) -> None:
        table = "lora_embedding_A" in parts
        wanted = [f"lora_{'embedding_' * table}{letter}" for letter in "AB"]
        wanted += ["lora_magnitude_vector"] * self._config.use_dora
        if others := [one.name for part, one in parts.items() if part not in (*wanted, "lora_B.bias")]:
            self._refuse_unknown(others)
        if lacking := [part for part in wanted if part not in parts]:
            raise InputError(f"{self._adapter.source.model}: {module} lacks its {lacking[0]}; save the adapter again")
        down, up, magnitudes = parts[wanted[0]], parts[wanted[1]], parts.get("lora_magnitude_vector")
        transposed = table or (self._base.config.get("model_type") in _CONV1D and _bare(f"{module}.weight") != _HEAD)
        if len(base.shape) != 2:
            raise InputError(f"{self._adapter.source.model}: it adapts {module}, which is no matrix; {MERGE_IT}")
        if down.shape[:1] != (rank,):
            path = self._adapter.folder / CONFIG
            raise InputError(f"{path}: it gives {module} the rank {rank}, but its weights have another; correct it")
        outputs, inputs = base.shape[:: -1 if transposed else 1]
        bias = parts.get("lora_B.bias")
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)) or any(
            one.shape != (outputs,) for one in (magnitudes, bias) if one
        ):
            self._refuse(f"{module} has {inputs} inputs and {outputs} outputs, unlike its factors")
        if base.name == self._tied and not self._config.ensure_weight_tying:
            warn(f"{module} is tied, so its update changes both the embedding and the head, as in peft's merge")
        self.tensors[base.name] = merged(LowRankUpdate(base, down, up, scale, transposed, magnitudes))
        if bias:
            before = self._changed_by(f"{module}.bias")
            self.tensors[before.name] = merged(AddedBias(before, bias, scale))
