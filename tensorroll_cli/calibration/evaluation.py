"""How far quantized models' predictions are from their source's.

Logits are never whole. They are made from the last states and a window of the head's rows at a time, or from a packed
head and a few of the states.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.protocol import Backend
from ..execution.reading import RestoredWeights
from ..execution.verification import refuse_damaged
from ..formats.arrays import Floats
from ..models import Model
from ..runtime.errors import InputError, some
from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from ..runtime.observer import Advance, stage, warn
from ..sources import tensor as stored
from ..sources.scan import windows
from ..targets.artifact import Artifact, Restorable
from . import TORCH_BYTES
from .calibrate import checked_digests
from .corpus import reading_footprint
from .devices import torch_session
from .network import Network
from .scores import DEFAULT_TEXT, LENGTH, SEQUENCES, Evaluation, Score, Scorer, default_text
from .sizes import HEAD_ROWS, Sizes, claim
from .text import Text

HeadRows = Callable[[range], Tensor]
Pack = Callable[[Restorable], Tensor | None]
"""Gives a container's tensor as its runtime holds it, or None if that decodes it."""
_ALL = slice(None)


class _Predictions:
    """What a model's logits come to at each position, gathered over windows of the vocabulary."""

    def __init__(self, labels: Tensor) -> None:
        self._labels = labels
        self.log_total = torch.full(labels.shape, -math.inf, dtype=torch.float64)
        self.top_token = torch.zeros_like(labels)
        self._top_logit = torch.full(labels.shape, -math.inf, device=labels.device)
        self._label_logit = torch.zeros_like(self._top_logit)

    def add(self, rows: range, logits: Tensor, positions: slice = _ALL) -> None:
        top_logit, top_column = logits.max(1)
        total = (logits - top_logit[:, None]).exp_().sum(1)
        log_total = top_logit.cpu().double() + total.cpu().double().log()
        self.log_total[positions] = torch.logaddexp(self.log_total[positions], log_total)
        is_higher = top_logit > self._top_logit[positions]
        self.top_token[positions] = torch.where(is_higher, top_column + rows.start, self.top_token[positions])
        self._top_logit[positions] = torch.maximum(top_logit, self._top_logit[positions])
        labels = self._labels[positions]
        label_column = (labels - rows.start).clamp(0, len(rows) - 1)
        label_logit = logits.gather(1, label_column[:, None])[:, 0]
        has_label = label_column + rows.start == labels
        self._label_logit[positions] = torch.where(has_label, label_logit, self._label_logit[positions])

    @property
    def perplexity(self) -> Tensor:
        return (self.log_total - self._label_logit.cpu()).mean().exp()


class _Source(NamedTuple):
    states: Tensor
    """The head's input, at each position that is scored."""
    predictions: _Predictions


class TorchScorer(Scorer):
    """As llama-perplexity does, it scores the second half of each sequence, where there is context enough."""

    def __init__(
        self, model: Model, text: Path | None, device: str, decoder: Backend, pack: Pack, resources: Resources
    ) -> None:
        self._pack = pack
        self._model, self._text, self._decoder, self._resources = model, text, decoder, resources
        with torch_session(resources.threads):
            self._network = Network(model, "evaluated", device)
        head = self._network.weights.sole_source(self._network.head)
        if head is None:
            raise InputError(f"{model.source.model}: it cannot be evaluated, as its head is not stored as one matrix")
        self._head = head
        self._length = min(LENGTH, self._network.context)
        self._words = Text(model, self._network.shapes[self._network.embedding][0], resources.memory)

    @property
    def needs(self) -> Needs:
        sizes = Sizes(self._network, SEQUENCES * self._length)
        reading = [reading_footprint(self._text)] if self._text else []
        return Needs(local_steps=(sizes.tracing(), sizes.evaluating(self._length), *reading), libraries=TORCH_BYTES)

    def check(self, artifact: Artifact) -> None:
        RestoredWeights(artifact, self._model, self._decoder)

    @cached_property
    def _tokens(self) -> Tensor:
        words, text, length = self._words, self._text, self._length
        ids = words.of_file(text, length, SEQUENCES, spread=False) if text else words.encode(default_text())
        tokens = words.windows(ids, text or "the default text", length, SEQUENCES, spread=not text)
        if tokens.numel() < length:
            warn(f"{text}: it has only {tokens.numel()} tokens, so the figures are rough")
        return tokens.to(self._network.device)

    @property
    def _first_scored(self) -> int:
        return self._tokens.shape[1] // 2

    @property
    def _labels(self) -> Tensor:
        return self._tokens[:, self._first_scored + 1 :].flatten()

    @cached_property
    def _source(self) -> _Source:
        network, predictions = self._network, _Predictions(self._labels)
        checked_digests(network, self._resources)
        network.trace()
        claim(self._resources.memory, Sizes(network, self._tokens.numel()).evaluating(self._length))
        with stage("Scoring", len(network.stages) + 1, "stages") as advance:
            states = self._last_states(advance)
            for rows, logits in self._logits(states, self._source_head):
                predictions.add(rows, logits)
        return _Source(states, predictions)

    def _source_head(self, rows: range) -> Tensor:
        return torch.from_numpy(stored.widened(self._head.read(rows))).to(self._network.device)

    def score(self, artifact: Artifact, scratch: Path | None) -> Evaluation:
        network, weights = self._network, RestoredWeights(artifact, self._model, self._decoder)
        if artifact.only_ours:
            refuse_damaged(artifact, self._resources)
        if wrong := some(weights.differences()):
            warn(f"{artifact.path} differs from the source in {wrong}; these figures ignore that; its runtime will not")
        with torch_session(self._resources.threads):
            source = self._source
            network.use(partial(self._as_run, weights))
            with stage("Scoring", len(network.stages) + 1, "stages") as advance:
                states = self._last_states(advance)
                stored_head = weights.own_head()
                head = network.read(network.head) if stored_head is None else torch.from_numpy(stored_head)
                divergence, predictions = self._compared(source, states, head.to(network.device))
        return Evaluation(
            against=self._model.source.name,
            text=str(self._text) if self._text else DEFAULT_TEXT,
            tokens=len(divergence),
            tokens_sha256=hashlib.sha256(self._tokens.cpu().numpy().tobytes()).hexdigest(),
            device=network.device.type,
            perplexity=float(source.predictions.perplexity),
            artifacts=(_score(artifact, divergence, predictions, source.predictions),),
        )

    def _as_run(self, weights: RestoredWeights, tensor: stored.Tensor) -> Floats | Tensor:
        """As in `load_model`, a container's weights stay packed on the processor, and only there."""
        forms = weights.as_stored(tensor) if self._network.device.type == "cpu" else None
        packed = self._pack(forms) if forms else None
        return weights.of(tensor) if packed is None else packed

    def _last_states(self, advance: Advance) -> Tensor:
        """[scored positions, width]"""
        network, tokens = self._network, self._tokens[:, :-1]
        flow = torch.empty(*tokens.shape, network.shapes[network.embedding][1], device=network.device)
        sequences, each_flow = torch.split(tokens, 1), torch.split(flow, 1)
        network.embed(sequences, each_flow)
        for held, run in network.stages:
            with network.holding(held):
                for sequence, states in zip(sequences, each_flow, strict=True):
                    states.copy_(run(sequence, states))
            advance(1)
        return flow[:, self._first_scored :].flatten(0, 1).contiguous()

    def _logits(self, states: Tensor, head_rows: HeadRows) -> Iterator[tuple[range, Tensor]]:
        whole = self._network.logits
        for rows in windows(self._head.shape[0], HEAD_ROWS):
            bias = None if whole.bias is None else whole.bias[rows.start : rows.stop]
            yield rows, replace(whole, bias=bias).of(states, head_rows(rows))

    def _artifact_logits(self, states: Tensor, head: Tensor) -> Iterator[tuple[range, Tensor]]:
        if not _is_packed(head):
            yield from self._logits(states, lambda rows: head[rows.start : rows.stop])
            return
        logits = self._network.logits.of_packed(states, head)
        for rows in windows(len(head), HEAD_ROWS):
            yield rows, logits[:, rows.start : rows.stop]

    def _compared(self, source: _Source, states: Tensor, head: Tensor) -> tuple[Tensor, _Predictions]:
        """KL is the mean gap between the logits, under the source's probabilities, less that between the totals."""
        predictions, source_total = _Predictions(self._labels), source.predictions.log_total
        gap, mass = torch.zeros_like(source_total), torch.zeros_like(source_total)
        offset = source_total.float().to(states.device)[:, None]
        step = _positions_at_once(head, len(states))
        for first in range(0, len(states), step):
            positions = slice(first, first + step)
            source_windows = self._logits(source.states[positions], self._source_head)
            artifact_windows = self._artifact_logits(states[positions], head)
            for (rows, source_logits), (_, logits) in zip(source_windows, artifact_windows, strict=True):
                predictions.add(rows, logits, positions)
                probabilities = (source_logits - offset[positions]).exp_()
                mass[positions] += probabilities.sum(1).cpu()
                gap[positions] += source_logits.sub_(logits).mul_(probabilities).sum(1).cpu()
        return (gap / mass - (source_total - predictions.log_total)).clamp(min=0), predictions


def _is_packed(weight: Tensor) -> bool:
    return getattr(weight, "packed", False)


def _score(artifact: Artifact, divergence: Tensor, predictions: _Predictions, source: _Predictions) -> Score:
    figures = {
        "kl": divergence.mean(),
        "kl_standard_error": divergence.std() / math.sqrt(len(divergence)),
        "kl_99th_percentile": divergence.quantile(0.99),
        "perplexity": predictions.perplexity,
    }
    return Score(
        path=str(artifact.path),
        bytes=artifact.bytes,
        top_token_agreement=float((predictions.top_token == source.top_token).cpu().double().mean()),
        **{name: float(value) for name, value in figures.items() if value.isfinite()},
    )


def _positions_at_once(head: Tensor, positions: int) -> int:
    """A packed head gives all its rows at once. Those logits take the room of two windows and a quarter of the head."""
    if not _is_packed(head):
        return positions
    vocabulary, width = head.shape
    return max(1, width // 4 + 2 * positions * HEAD_ROWS // vocabulary)
