"""The model in torch, a block at a time. Our own readers bring the weights, so they are the ones that get quantized."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights

from ..formats.hessian import Floats
from ..models.families import model_type
from ..models.language import LanguageModel
from ..models.parameters import EMBEDDING, Parameter
from ..runtime.errors import InputError, TensorRollError
from ..sources.scan import window_rows, windows
from ..sources.tensor import as_matrix, widened
from .experts import Experts


@contextmanager
def torch_session(threads: int) -> Iterator[torch.device]:
    """A GPU when torch has one."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    before = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    except torch.OutOfMemoryError as error:
        raise TensorRollError("a block does not fit on the GPU in F32; hide it with CUDA_VISIBLE_DEVICES=") from error
    finally:
        torch.set_num_threads(before[0])
        transformers.logging.set_verbosity(before[1])


def source_weights(parameter: Parameter) -> Floats:
    tensor = parameter.source
    values = np.empty(as_matrix(tensor.shape), np.float32)
    for rows in windows(len(values), window_rows(tensor.shape)):
        values[rows.start : rows.stop] = widened(tensor.read(rows))
    return values


def _absent(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


class Network:
    """In F32. Only its norms and position table stay in memory. The head is kept apart from `body`."""

    def __init__(self, language: LanguageModel, device: torch.device) -> None:
        self.parameters, self.family, self.device = language.parameters, language.family, device
        self.embedding, self.head = language.embedding, language.head
        config, folder = language.checkpoint.config, language.checkpoint.folder
        settings = {key: value for key, value in config.items() if key not in ("model_type", "text_config")}
        settings |= {"vocab_size": self.embedding.shape[0], "pad_token_id": None}
        try:
            self.config = transformers.AutoConfig.for_model(model_type(config), **settings)
        except Exception as error:  # Its validators raise many kinds.
            raise InputError(f"{folder / 'config.json'}: transformers refuses it: {error}") from error
        with no_init_weights(), register_module_parameter_registration_hook(_absent):  # type: ignore[arg-type]
            self.body: Any = transformers.AutoModel.from_config(self.config, dtype=torch.float32)
        for module in self.body.eval().modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
        self.context: int = self.config.max_position_embeddings
        self.embedding_scale = float(getattr(self.body.get_input_embeddings(), "embed_scale", 1))
        self.blocks = next(child for child in self.body.children() if isinstance(child, nn.ModuleList))
        self.final_norm = self.module(next(one for one in self.parameters if one.standard_name == "output_norm.weight"))
        self.layers = [[one for one in self.parameters if one.layer == layer] for layer in range(len(self.blocks))]
        self._experts: dict[int | None, Experts] = {}
        for layer in {one.layer or 0 for one in self.parameters if one.expert}:
            stacked: Any = self.blocks[layer].get_submodule(self.family.experts_module)
            self._experts[layer] = Experts(self.layers[layer], stacked.act_fn)
            self.blocks[layer].set_submodule(self.family.experts_module, self._experts[layer])
        self._calls: dict[tuple[int, tuple[int, ...]], tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self.use(source_weights)

    def module(self, parameter: Parameter) -> nn.Module:
        if parameter.role == EMBEDDING:
            embedding: nn.Module = self.body.get_input_embeddings()
            return embedding
        if parameter.expert:
            return self._experts[parameter.layer].matrix(parameter.expert.number, parameter.role)
        found: nn.Module = self.body.get_submodule(parameter.name.rpartition(".")[0])
        return found

    def use(self, weights: Callable[[Parameter], Floats]) -> None:
        """`weights` gives a parameter's values in the order of the checkpoint."""
        self._weights = weights
        self.load([one for one in self.parameters if one.layer is None and not one.role.matrix])

    def read(self, parameter: Parameter) -> Tensor:
        return torch.from_numpy(self._weights(parameter)).reshape(parameter.source.shape).to(self.device)

    def load(self, parameters: Sequence[Parameter], present: bool = True) -> None:
        for parameter in parameters:
            values = self.read(parameter) if present else torch.empty(parameter.source.shape, device="meta")
            name = parameter.source.name.rpartition(".")[2]
            setattr(self.module(parameter), name, nn.Parameter(values, requires_grad=False))

    @contextmanager
    def holding(self, parameters: Sequence[Parameter]) -> Iterator[None]:
        self.load(parameters)
        try:
            yield
        finally:
            self.load(parameters, present=False)

    def _before_blocks(self, shape: tuple[int, ...], **inputs: Tensor) -> Tensor:
        """Runs the body with blocks that only note their arguments, such as masks and positions."""
        seen = []

        def note(layer: int, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self._calls[layer, shape] = args, kwargs
            seen.append(states)
            return states

        for layer, block in enumerate(self.blocks):
            block.forward = partial(note, layer)
        try:
            self.body(**inputs, use_cache=False)
        finally:
            for block in self.blocks:
                del block.forward
        return seen[0]

    def embed(self, batches: Sequence[Tensor], flow: Sequence[Tensor]) -> None:
        """Fills each batch's [sequences, length, width] with the first block's input."""
        with self.holding([self.embedding]):
            for tokens, states in zip(batches, flow, strict=True):
                states.copy_(self._before_blocks(tuple(states.shape), input_ids=tokens))

    def through(self, layer: int, states: Tensor) -> Tensor:
        """The block must be held."""
        if (layer, shape := tuple(states.shape)) not in self._calls:
            with torch.no_grad():
                self._before_blocks(shape, inputs_embeds=torch.zeros_like(states))
        args, kwargs = self._calls[layer, shape]
        output: Tensor = self.blocks[layer](states, *args, **kwargs)
        return output
