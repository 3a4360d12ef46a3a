"""Any causal language model of transformers, run a stage at a time so that only that stage's weights are in memory.

The stages lead from the embedding's output to the head's input: what comes before the blocks, each block, and what
comes after them. Where blocks pass each other more than their states, all of that is one stage.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models import Model
from ..runtime.errors import InputError, some
from ..sources.tensor import Decoded
from .building import empty_model
from .devices import has_bf16
from .products import Product, Products, Stack
from .weights import Read, Weights, shaped, source_values

_PROBE_LENGTH = 12
_SLIGHT, _VAST = 2.0**-7, 2.0**20


class Stage(NamedTuple):
    held: Sequence[str]
    """The parameters to bring for it."""
    run: Callable[[Tensor, Tensor], Tensor]
    """From tokens and states to states."""


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's product: it adds a bias, scales the sum, and may cap it softly."""

    bias: Tensor | None = None
    scale: float = 1
    cap: float | None = None

    def of(self, hidden: Tensor, head: Tensor, out: Tensor | None = None) -> Tensor:
        if head.dtype == hidden.dtype:
            logits = torch.mm(hidden * self.scale, head.T, out=out)
        else:
            narrow = (hidden * self.scale).to(head.dtype) @ head.T
            logits = narrow.float() if out is None else out.copy_(narrow)
        return self._finished(logits)

    def of_packed(self, hidden: Tensor, head: Tensor) -> Tensor:
        return self._finished(nn.functional.linear(hidden * self.scale, head))

    def _finished(self, logits: Tensor) -> Tensor:
        if self.bias is not None:
            logits.add_(self.bias, alpha=self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


class _ReachedError(Exception):
    """Ends a forward pass early, with the states there."""


def _states_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]  # type: ignore[no-any-return]


def _states_out(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _reach(*args: Any, **kwargs: Any) -> None:
    raise _ReachedError(_states_in(args, kwargs))


@contextmanager
def _standing_in(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards:
            module.forward = forward
            stack.callback(delattr, module, "forward")
        yield


class Network:
    """In F32, until it is told to `narrow`. What lies outside the blocks is held, but for the embedding and head."""

    def __init__(self, model: Model, purpose: str, device: torch.device | str) -> None:
        """Reads no weights. Call `trace` before running it."""
        self.model: Any = empty_model(model, purpose)
        self.device = device = torch.device(device)
        self.config, self._name = self.model.config.get_text_config(), model.source.model
        self.weights = Weights(self.model, model.tensors)
        self._read: Read = source_values
        self._lookup, self._head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        paths = {module: f"{path}." if path else "" for path, module in self.model.named_modules()}
        decoder = self.model.get_decoder() if self.model.config is not self.config else self.model
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        if not (lists and isinstance(self._lookup, nn.Embedding) and isinstance(self._head, nn.Linear)):
            raise InputError(f"{self._name}: it cannot be {purpose}, as it is not an embedding, blocks and a head")
        self.blocks = list(max(lists, key=lambda module: sum(map(Tensor.numel, module.parameters()))))
        self.embedding, self.head = f"{paths[self._lookup]}weight", f"{paths[self._head]}weight"

        state = self.model.state_dict()
        names = [name for name in state if name.startswith((paths[decoder], paths[self._head], paths[self._lookup]))]
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(state[name].shape) for name in names if name in self.weights.shapes
        }
        self._check([name for name in names if state[name].is_meta and name not in self.shapes])
        self.layers = [[name for name in self.shapes if name.startswith(paths[block])] for block in self.blocks]
        inner = {self.embedding, self.head}.union(*self.layers)
        self.resident = [name for name in self.shapes if name not in inner]
        self.stacks = {
            name: Stack(1, (module.out_features, module.in_features))
            for module, path in paths.items()
            if isinstance(module, nn.Linear) and (name := f"{path}weight") in self.shapes and name != self.head
        }
        """Its matrices. `trace` finds those that are in no Linear module, and any further tables of tokens."""
        for module in paths:
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 1 << 20
        self.stages = [Stage((), self._before), *map(self._stage, range(len(self.blocks))), Stage((), self._after)]
        self.logits, self.embedding_scale = Logits(), 1.0
        # Nothing shows that a model which was published in F32 or F16 bears BF16. GPT-2 and Pythia do not.
        stored_wide = all(
            tensor.dtype != "BF16" and not (isinstance(tensor, Decoded) and tensor.widens)
            for name in (self.embedding, *self.stacks)
            for tensor in self.weights.sources(name)
        )
        self.dtype = torch.bfloat16 if has_bf16(device) and not stored_wide else torch.float32
        """Of its matrices and their products, once narrowed."""
        self._narrow, self._staged = set[str](), dict[str, Tensor]()
        self._names, self._results = dict[int, str](), dict[nn.Module, int]()
        self._calls: dict[tuple[int, tuple[int, ...]], tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self.unload(name for name, values in state.items() if values.is_meta)

    def _check(self, missing: Sequence[str]) -> None:
        if missing:
            raise InputError(f"{self._name}: its config calls for {some(missing)}, which it lacks; is a shard missing?")
        for name, shape in self.shapes.items():
            stored_shape = self.weights.shapes[name]
            if math.prod(stored_shape) != math.prod(shape) or (shape[1:] and stored_shape != shape):
                raise InputError(
                    f"{self.weights.sources(name)[0].name}: its shape is {list(stored_shape)}, but config.json implies "
                    f"{list(shape)}; use the config that belongs to these weights"
                )

    def use(self, read: Read) -> None:
        """`read` gives the values to use for a tensor of the checkpoint."""
        self._read = read
        self.load(self.resident)

    def narrow(self) -> None:
        """After `trace`. Norms, the states between blocks and their gradients stay in F32."""
        if self.dtype != torch.float32:
            self._narrow = {self.embedding, self.head, *self.stacks}
            self._lookup.register_forward_hook(lambda module, args, rows: rows.float())
            self.load(self.resident)

    def computing(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=bool(self._narrow), cache_enabled=False)

    def read(self, name: str) -> Tensor:
        return self.weights.read([name], self._read, self._narrow)[name].to(self.device)

    def exact(self, name: str, held: Tensor) -> Tensor:
        """Its values as they are in the checkpoint, which are the held ones unless narrowing has rounded those."""
        if name in self._narrow and any(tensor.dtype != "BF16" for tensor in self.weights.sources(name)):
            return self.weights.read([name], self._read)[name]
        return held

    def values(self, name: str) -> Tensor:
        """Of one that is held."""
        path, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(path), attribute)  # type: ignore[no-any-return]

    def _put(self, name: str, values: Tensor) -> Tensor:
        path, _, attribute = name.rpartition(".")
        before = self.values(name)
        self._names.pop(id(before), None)
        values = nn.Parameter(values, requires_grad=False) if isinstance(before, nn.Parameter) else values
        setattr(self.model.get_submodule(path), attribute, values)
        return values

    def load(self, names: Sequence[str]) -> None:
        staged = {name: self._staged[name] for name in names if name in self._staged}
        read = self.weights.read((name for name in names if name not in staged), self._read, self._narrow)
        for name, values in (staged | read).items():
            self._names[id(self._put(name, shaped(values, self.shapes[name]).to(self.device)))] = name

    def unload(self, names: Iterable[str]) -> None:
        """Each keeps its shape, dtype and device, which models ask for, and is 1 throughout."""
        for name in names:
            self._put(name, torch.ones((), device=self.device).expand(self.values(name).shape))

    @contextmanager
    def holding(self, names: Sequence[str]) -> Iterator[None]:
        self.load(names)
        try:
            yield
        finally:
            self.unload(names)

    @contextmanager
    def streaming(self, first: int = 0, staged: int = 0) -> Iterator[None]:
        """The blocks from `first` on are brought as they are reached: so many from host memory, the rest from disk."""
        with ExitStack() as hooks:
            hooks.callback(self._staged.clear)
            for layer_names in self.layers[first : first + staged]:
                self._staged |= self.weights.read(layer_names, self._read, self._narrow)
            for block, layer_names in list(zip(self.blocks, self.layers, strict=True))[first:]:
                hooks.enter_context(
                    block.register_forward_pre_hook(lambda *_, layer_names=layer_names: self.load(layer_names))
                )
                hooks.enter_context(
                    block.register_forward_hook(lambda *_, layer_names=layer_names: self.unload(layer_names))
                )
            yield

    @contextmanager
    def recording(self, seen: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Gives the number and the input of each stage after the first, as the whole model runs."""

        def before(at: int, block: nn.Module, args: Any, kwargs: Any) -> None:
            seen(at, _states_in(args, kwargs))

        def after(block: nn.Module, args: Any, result: Any) -> None:
            seen(len(self.stages) - 1, _states_out(result))

        with ExitStack() as hooks:
            for at, block in enumerate(self.blocks, 1):
                hooks.enter_context(block.register_forward_pre_hook(partial(before, at), with_kwargs=True))
            hooks.enter_context(self.blocks[-1].register_forward_hook(after))
            yield

    def watching(self, seen: Callable[[Product], None]) -> Products:
        return Products(self._names, seen)

    def embed(self, batches: Sequence[Tensor], flow: Sequence[Tensor]) -> None:
        """Fills each batch's [sequences, length, width] with the first stage's input."""
        with self.holding([self.embedding]):
            for tokens, states in zip(batches, flow, strict=True):
                states.copy_(self._lookup(tokens))

    @property
    def chained(self) -> bool:
        return len(self.stages) > 1

    def trace(self) -> None:
        """Runs a few tokens through the model, to see its matrices, its logits, and whether its blocks run apart."""
        self.use(source_values)
        vocabulary, width = self.shapes[self.embedding]
        count, hidden = 2 * min(_PROBE_LENGTH, self.context), list[Tensor]()
        tokens = torch.linspace(vocabulary // 4, vocabulary // 2, count, device=self.device).long().view(2, -1)
        self.embedding_scale = float(self._lookup(tokens).mean())
        states = torch.empty(*tokens.shape, width, device=self.device)
        self.embed([tokens], [states])

        def head(inputs: Tensor) -> Tensor:
            hidden.append(inputs)
            row = nn.functional.pad(inputs.new_tensor([_SLIGHT, _VAST]), (0, self._head.out_features - 2))
            return row.repeat(*inputs.shape[:-1], 1)

        def note_result(block: nn.Module, args: Any, result: Any) -> None:
            self._results[block] = 0 if isinstance(result, Tensor) else len(result)

        def note_stack(product: Product) -> None:
            if product.inputs.is_floating_point() or torch.equal(product.inputs, tokens):  # Not a table of positions.
                self.stacks.setdefault(product.name, product.stack)

        with ExitStack() as hooks, self.streaming(), self.watching(note_stack):
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(note_result))
            slight, vast = self._forward(tokens, states, [(self._head, head)]).logits[0, -1, :2].tolist()
        if not hidden or hidden[0].shape != states.shape:
            raise InputError(
                f"{self._name}: its head does not read states as wide as its embedding, so it cannot be run"
            )
        scale = slight / _SLIGHT
        self.logits = Logits(self._head.bias, scale, vast if vast < scale * _VAST / 2 else None)
        if not self._runs_apart(tokens, states, hidden[0]):
            self.stages = [Stage([name for layer_names in self.layers for name in layer_names], self._to_head)]

    def _runs_apart(self, tokens: Tensor, states: Tensor, expected: Tensor) -> bool:
        """Its sequences take turns at each stage, so that anything which one leaves behind shows in the other."""
        flow = list(torch.split(states, 1))
        with suppress(TypeError, ValueError, LookupError, AttributeError, RuntimeError, _ReachedError):
            for stage in self.stages:
                with self.holding(stage.held):
                    flow = list(map(stage.run, torch.split(tokens, 1), flow))
                if flow[0].shape[1:] != states.shape[1:]:
                    return False
            return not (torch.cat(flow) - expected).norm() > 1e-3 * expected.norm()
        return False

    def _forward(self, tokens: Tensor, embedded: Tensor, others: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Any:
        with _standing_in([(self._lookup, lambda *_, **__: embedded.clone()), *others]):
            return self.model(input_ids=tokens, use_cache=False)

    def _until(
        self, module: nn.Module, tokens: Tensor, embedded: Tensor, block: Callable[..., Tensor] | None
    ) -> Tensor:
        """The input of a module. `block` stands in for each of the others, and is told its number first."""

        def stand_in(layer: int, *args: Any, **kwargs: Any) -> Any:
            states, count = block and block(layer, *args, **kwargs), self._results[self.blocks[layer]]
            return (states, *[None] * (count - 1)) if count else states

        others = [(other, partial(stand_in, layer)) for layer, other in enumerate(self.blocks) if block]
        try:
            self._forward(tokens, embedded, [*others, (module, _reach)])
        except _ReachedError as reached:
            return reached.args[0]  # type: ignore[no-any-return]
        raise LookupError(module)

    def _before(self, tokens: Tensor, states: Tensor) -> Tensor:
        return self._until(self.blocks[0], tokens, states, None)

    def _after(self, tokens: Tensor, states: Tensor) -> Tensor:
        return self._until(self._head, tokens, torch.zeros_like(states), lambda *_, **__: states)

    def _to_head(self, tokens: Tensor, states: Tensor) -> Tensor:
        return self._until(self._head, tokens, states, None)

    def _stage(self, layer: int) -> Stage:
        def note(at: int, *args: Any, **kwargs: Any) -> Tensor:
            states: Tensor = args[0] if args else kwargs.pop("hidden_states")
            self._calls[at, tuple(states.shape)] = args[1:], kwargs
            return states

        def run(tokens: Tensor, states: Tensor) -> Tensor:
            """Its other arguments, such as masks and positions, are noted once for each shape."""
            if (layer, tuple(states.shape)) not in self._calls:
                with torch.no_grad():
                    self._until(self._head, torch.zeros_like(tokens), torch.zeros_like(states), note)
            args, kwargs = self._calls[layer, tuple(states.shape)]
            return _states_out(self.blocks[layer](states.clone(), *args, **kwargs))

        return Stage(self.layers[layer], run)
