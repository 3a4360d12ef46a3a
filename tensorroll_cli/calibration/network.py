"""The model in torch. Its weights come from our own readers, so they are the ones that get quantized."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ..checkpoint import Checkpoint
from ..checkpoint.config import language_config
from ..checkpoint.safetensors_file import as_matrix, widened
from ..errors import InputError, TensorRollError
from ..formats.feedback import Floats
from ..parallel import usable_cores
from ..targets.gguf import bare_name, model_type
from ..targets.model import Model, Role, Slot


@contextmanager
def torch_session(threads: int | None) -> Iterator[torch.device]:
    """A GPU when torch has one."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    before = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads or usable_cores())
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    except torch.OutOfMemoryError as error:
        raise TensorRollError("the model does not fit on the GPU in F32; hide it with CUDA_VISIBLE_DEVICES=") from error
    finally:
        torch.set_num_threads(before[0])
        transformers.logging.set_verbosity(before[1])


class Network:
    """In F32. The head is kept apart from `body`, whose output is the head's input."""

    def __init__(self, checkpoint: Checkpoint, model: Model, device: torch.device) -> None:
        self.slots, self.device = model.slots, device
        self.embedding_slot = next(slot for slot in self.slots if slot.role == Role.EMBEDDING)
        config = language_config(checkpoint)
        settings = {key: value for key, value in config.items() if key not in ("model_type", "text_config")}
        settings |= {"vocab_size": self.embedding_slot.shape[0], "pad_token_id": None}
        try:
            self.config = transformers.AutoConfig.for_model(model_type(config), **settings)
        except Exception as error:  # Its validators raise many kinds.
            raise InputError(f"{checkpoint.folder / 'config.json'}: transformers refuses it: {error}") from error
        with no_init_weights(), device:
            self.body: Any = transformers.AutoModel.from_config(self.config, dtype=torch.float32)
        self.body.eval().requires_grad_(False)
        self.context: int = self.config.max_position_embeddings
        self.head = torch.empty(0)
        self.load(lambda slot: widened(slot.source.read(range(as_matrix(slot.source.shape)[0]))))

    def module(self, slot: Slot) -> nn.Module:
        if slot.role == Role.EMBEDDING:
            embedding: nn.Module = self.body.get_input_embeddings()
            return embedding
        found: nn.Module = self.body.get_submodule(bare_name(slot.source.name).rpartition(".")[0])
        return found

    def load(self, weights: Callable[[Slot], Floats]) -> None:
        """`weights` gives a slot's values in the order of the checkpoint."""
        head = None
        for slot in self.slots:
            values = torch.from_numpy(weights(slot)).reshape(slot.source.shape).to(self.device)
            if slot.role == Role.HEAD:
                head = values
            else:
                self.module(slot).get_parameter(slot.source.name.rpartition(".")[2]).data = values
        self.head = self.body.get_input_embeddings().weight.data if head is None else head

    @property
    def blocks(self) -> nn.ModuleList:
        return next(child for child in self.body.children() if isinstance(child, nn.ModuleList))

    @property
    def final_norm(self) -> nn.Module:
        return self.module(next(slot for slot in self.slots if slot.name == "output_norm.weight"))

    def hidden(self, tokens: Tensor) -> Tensor:
        """[sequences, length] to [sequences, length, width]."""
        states: Tensor = self.body(tokens, use_cache=False).last_hidden_state
        return states
