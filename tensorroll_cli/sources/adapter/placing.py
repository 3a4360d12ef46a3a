"""A base's tensors, as an adapter changes them one by one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn

from ...runtime.errors import InputError, some
from ..checkpoint import Checkpoint
from ..location import Location
from ..scan import window_rows, windows
from ..tensor import Tensor, as_matrix
from .config import MERGE_IT
from .merging import Factor, LowRankUpdate, ReplacedBands, merged
from .sites import EMBEDDING, HEAD, Site, Sites, common_name

_IN_FIRST_LAYER = re.compile(r"(?P<prefix>.*?)(?P<layers>layers|h)\.0\..*")


class Product(NamedTuple):
    """What LoRA adds to a matrix."""

    down: Factor
    """[rank, inputs]."""
    up: Factor
    """[outputs, rank]."""
    scale: float
    magnitudes: Tensor | None = None


class Merge:
    """The embedding and a tied head are two tensors here, since an adapter may change either one alone."""

    def __init__(self, base: Checkpoint, adapter: Location, trained_on: str | None) -> None:
        self.base, self.adapter, self._trained_on = base, adapter, trained_on
        self._tensors = dict(base.tensors)
        self._bands = defaultdict[str, dict[range, Tensor]](dict)
        names = {common_name(name): name for name in base.tensors}
        self.embedding = next((name for common, name in names.items() if EMBEDDING.fullmatch(common)), None)
        self.head = names.get(HEAD, HEAD)
        flags = (config.get("tie_word_embeddings") for config in (base.config, base.side_file("config.json")))
        stated = [flag for flag in flags if flag is not None]
        self._may_tie = any(stated) or not stated
        if self._may_tie:
            self._add_the_other_end()
        self.base_tokens = self._tensors[self.embedding].shape[0] if self.embedding else 0
        self.sites = Sites(self._tensors, base.config.get("model_type"))
        self.untied = False
        """Whether a head that was the embedding no longer is."""

    def _add_the_other_end(self) -> None:
        if self.embedding:
            self._tensors.setdefault(self.head, replace(self._tensors[self.embedding], name=self.head))
        elif self.head in self._tensors:
            layers = (name for name in self._tensors if common_name(name).startswith(("layers.0.", "h.0.")))
            if layer := _IN_FIRST_LAYER.fullmatch(next(layers, "")):
                self.embedding = layer["prefix"] + ("wte.weight" if layer["layers"] == "h" else "embed_tokens.weight")
                self._tensors[self.embedding] = replace(self._tensors[self.head], name=self.embedding)

    @cached_property
    def tied(self) -> bool:
        """In the base. transformers does not tie two that are stored and differ."""
        if not (self._may_tie and self.embedding):
            return False
        embedding, head = self.base.tensors.get(self.embedding), self.base.tensors.get(self.head)
        if not (embedding and head):
            return True
        bands = windows(as_matrix(head.shape)[0], window_rows(head.shape))
        return head.shape == embedding.shape and all(
            head.read(rows).tobytes() == embedding.read(rows).tobytes() for rows in bands
        )

    def is_tied_end(self, name: str) -> bool:
        return name in (self.embedding, self.head) and self.tied

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Once every change is made."""
        banded = {name: merged(ReplacedBands(self._tensors[name], bands)) for name, bands in self._bands.items()}
        tensors = self._tensors | banded
        return tensors if self.untied else {name: tensors[name] for name in self.base.tensors}

    def tensor(self, name: str) -> Tensor:
        """What the trained model had under that name, as it is so far."""
        tensor = self.sites.tensor(name)
        if not (tensor and tensor.numeric):
            self.refuse_base(f"it changes {name}, which the model lacks")
        return tensor

    def store(self, tensor: Tensor, both_ends: bool = False) -> None:
        """With `both_ends`, what changes the embedding or the head changes the other too, if the base ties them."""
        self._tensors[tensor.name] = tensor
        if not (self.embedding and self.is_tied_end(tensor.name)):
            return
        if both_ends:
            self._tensors |= {name: replace(tensor, name=name) for name in (self.embedding, self.head)}
        else:
            self.untied = True

    def replace(self, name: str, tensor: Tensor, both_ends: bool) -> None:
        if common_name(name).startswith(("score.", "classifier.")) and not self.sites.tensor(name):
            raise InputError(f"{self.adapter.source.model}: it adds the classification head {name}; {MERGE_IT}")
        base = self.tensor(name)
        by_token = int(base.name in (self.embedding, self.head))
        if tensor.shape[by_token:] != base.shape[by_token:]:
            self.refuse_base(f"its {name} has the shape {list(tensor.shape)}, not {list(base.shape)}")
        self.store(replace(tensor, name=base.name), both_ends)

    def site(self, name: str) -> Site:
        site = self.sites.of(name)
        if not (site and self._tensors[site.tensor].numeric):
            self.refuse_base(f"it changes {name}, which the model lacks")
        return site

    def add(self, module: str, site: Site, product: Product, both_ends: bool = False) -> None:
        base = self._tensors[site.tensor]
        if site.rows:
            base = self._bands[site.tensor].get(site.rows) or base.part(base.name, site.rows)
        if len(base.shape) != 2:
            raise InputError(f"{self.adapter.source.model}: it adapts {module}, which is no matrix; {MERGE_IT}")
        height, inputs = base.shape[::-1] if site.transposed else base.shape
        outputs = len(range(height)[site.outputs or slice(None)])
        down, up, scale, magnitudes = product
        rank = down.shape[0]
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)) or (
            magnitudes and magnitudes.shape != (height,)
        ):
            self.refuse_base(f"{module} has {inputs} inputs and {outputs} outputs, unlike its factors")
        changed = merged(LowRankUpdate(base, down, up, scale, site.transposed, magnitudes, site.outputs))
        if site.rows:
            self._bands[site.tensor][site.rows] = changed
        else:
            self.store(changed, both_ends)

    def refuse_base(self, cause: str) -> NoReturn:
        named = f", which it names as {self._trained_on}" if self._trained_on else ""
        raise InputError(
            f"{self.adapter.source.model} does not fit {self.base.source.model}: {cause}; "
            f"give the model that it was trained on{named}"
        )

    def refuse_unknown(self, names: Sequence[str]) -> NoReturn:
        raise InputError(f"{self.adapter.source.model}: {some(names)} is no part of a plain LoRA adapter; {MERGE_IT}")

    def refuse_incomplete(self, cause: str) -> NoReturn:
        raise InputError(
            f"{self.adapter.source.model}: the adapter's trained weights are missing: {cause}; save it again, and "
            "under DeepSpeed's ZeRO-3 or FSDP gather its weights first (stage3_gather_16bit_weights_on_model_save)"
        )
