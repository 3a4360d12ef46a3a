"""A safetensors checkpoint: one file, shards with an index, or a repository on the Hub."""

import re
from functools import cached_property
from typing import Any

from .. import hub
from ..checkpoint import Checkpoint
from ..tensor import Tensor
from .file import own_metadata
from .fp8 import Scheme, multiplied_out, scheme_of
from .mxfp4 import unpacked
from .shards import INDEX, find_tensors, read_index

_QUANTIZED = re.compile(r"\.(weight[._]\w.*|qweight|qzeros|scales|SCB|codebooks|W_q)$")
_BUFFERS = (".attn.bias", "position_ids", "num_batches_tracked")
_AT_RUN_TIME = ("bitnet", "fp_quant")
"""These may keep weights in floats, and still compute something else with them."""


class SafetensorsCheckpoint(Checkpoint):
    suffix = ".safetensors"

    def read_tensors(self) -> dict[str, Tensor]:
        if self.source.hub_revision:
            hub.fetch_weights(self.source.model, self.folder)
        return find_tensors(self.folder, self.location.file)

    @cached_property
    def _fp8(self) -> Scheme | None:
        return scheme_of(self.quantization, self.folder / "config.json")

    @property
    def _mxfp4(self) -> bool:
        return self.quantization.get("quant_method") == "mxfp4"

    @cached_property
    def unread_quantization(self) -> dict[str, Any]:
        return {} if not self.quantization or self._fp8 or self._mxfp4 or self._in_floats() else self.quantization

    def _in_floats(self) -> bool:
        """A model that was loaded quantized and saved in floats keeps its config. The index may spare a download."""
        if self.quantization.get("quant_method") in _AT_RUN_TIME or self.quantization.get("transform_config"):
            return False
        index = self.folder / INDEX
        if index.is_file() and any(map(_QUANTIZED.search, read_index(index))):
            return False
        weights = [tensor for name, tensor in self.stored.items() if not name.endswith(_BUFFERS)]
        return all(tensor.numeric and not _QUANTIZED.search(tensor.name) for tensor in weights)

    @cached_property
    def _multiplied_out(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        if self._mxfp4:
            return unpacked(self.stored)
        scaled = any(tensor.dtype.startswith("F8_") or "weight_scale" in tensor.name for tensor in self.stored.values())
        return multiplied_out(self.stored, self._fp8) if scaled and not self.unread_quantization else (self.stored, {})

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._multiplied_out[0]

    @property
    def dropped(self) -> dict[str, str]:
        return self._multiplied_out[1]

    @cached_property
    def metadata(self) -> dict[str, str]:
        """Of its files; the first has the last word."""
        paths = sorted({tensor.path for tensor in self.tensors.values()}, reverse=True)
        return {key: text for path in paths for key, text in own_metadata(path).items()}
