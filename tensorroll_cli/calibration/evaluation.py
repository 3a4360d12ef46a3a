"""How far quantized models' predictions are from their source's."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..execution.reading import RestoredWeights
from ..formats.hessian import Floats
from ..models import Model
from ..runtime.errors import some
from ..runtime.files import check_space
from ..runtime.jobs import Resources
from ..runtime.observer import Advance, stage, warn
from ..targets.artifact import Artifact
from .calibrate import checked_digests
from .devices import torch_session
from .network import Network
from .scores import DEFAULT_TEXT, LENGTH, SEQUENCES, Evaluation, Score, default_text
from .sizes import Sizes, claim
from .text import Text


def compare_all(
    restored: Sequence[RestoredWeights],
    model: Model,
    text: Path | None,
    device: str,
    scratch: Path,
    resources: Resources,
) -> Evaluation:
    """As llama-perplexity does, it scores the second half of each sequence, where there is context enough."""
    for weights in restored:
        if wrong := some(weights.differences()):
            path = weights.artifact.path
            warn(f"{path} differs from the source in {wrong}; these figures ignore that; its runtime will not")
    with torch_session(resources.threads), (scratch / "logits").open("w+b") as kept:
        network = Network(model, "evaluated", device)
        words, length = Text(model, network.shapes[network.embedding][0]), min(LENGTH, network.context)
        ids = words.of_file(text, length, SEQUENCES, spread=False) if text else words.encode(default_text())
        tokens = words.windows(ids, text or "the default text", length, SEQUENCES, spread=not text)
        tokens, half = tokens.to(device), tokens.shape[1] // 2
        if tokens.numel() < length:
            warn(f"{text}: it has only {tokens.numel()} tokens, so the figures are rough")
        labels = tokens[:, half + 1 :]
        claim(resources.memory, foreseen := Sizes(network, tokens.numel()).evaluating(length))
        checked_digests(network, resources)
        network.trace()
        if (footprint := Sizes(network, tokens.numel()).evaluating(length)) > foreseen:
            claim(resources.memory, footprint)
        check_space(scratch / "logits", 4 * labels.numel() * network.shapes[network.head][0])
        scores, steps = [], (1 + len(restored)) * (len(network.stages) + 1)
        with stage("Scoring", steps, "stages") as advance:
            # The source's logits wait on the disk, so that only one head is ever in memory.
            for logits in _logits(network, tokens[:, :-1], half, lambda: None, advance):
                np.save(kept, logits.cpu().numpy())
            for weights in restored:
                network.use(weights.of)
                kept.seek(0)
                found = _logits(network, tokens[:, :-1], half, weights.own_head, advance)
                rows = [
                    _compare(torch.from_numpy(np.load(kept)).to(device), logits, wanted)
                    for logits, wanted in zip(found, labels, strict=True)
                ]
                divergence, same, surprise, source_surprise = torch.cat(rows, 1).cpu().double()
                scores.append(_score(weights.artifact, divergence, same, surprise))
    return Evaluation(
        against=model.source.name,
        text=str(text) if text else DEFAULT_TEXT,
        tokens=labels.numel(),
        tokens_sha256=hashlib.sha256(tokens.cpu().numpy().tobytes()).hexdigest(),
        device=network.device.type,
        perplexity=float(source_surprise.mean().exp()),
        artifacts=tuple(scores),
    )


def _logits(
    network: Network, tokens: Tensor, first: int, own_head: Callable[[], Floats | None], advance: Advance
) -> Iterator[Tensor]:
    """For each sequence, from a position on."""
    flow = torch.split(torch.empty(*tokens.shape, network.shapes[network.embedding][1], device=network.device), 1)
    network.embed(sequences := torch.split(tokens, 1), flow)
    for held, run in network.stages:
        with network.holding(held):
            for own, states in zip(sequences, flow, strict=True):
                states.copy_(run(own, states))
        advance(1)
    head = network.read(network.head) if (given := own_head()) is None else torch.from_numpy(given).to(network.device)
    yield from (network.logits.of(states[0, first:], head) for states in flow)
    advance(1)


def _compare(source_logits: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """[4, tokens]: KL divergence, whether the top tokens agree, and each side's surprise at the label."""
    source, ours = source_logits.log_softmax(-1), logits.log_softmax(-1)
    divergence = (source.exp() * (source - ours)).sum(-1).clamp(min=0)
    surprises = (-side.gather(1, labels[:, None])[:, 0] for side in (ours, source))
    return torch.stack([divergence, (source.argmax(-1) == ours.argmax(-1)).float(), *surprises])


def _score(artifact: Artifact, divergence: Tensor, same: Tensor, surprise: Tensor) -> Score:
    figures = {
        "kl": divergence.mean(),
        "kl_standard_error": divergence.std() / math.sqrt(len(divergence)),
        "kl_99th_percentile": divergence.quantile(0.99),
        "perplexity": surprise.mean().exp(),
    }
    return Score(
        path=str(artifact.path),
        bytes=artifact.bytes,
        top_token_agreement=float(same.mean()),
        **{name: float(value) for name, value in figures.items() if value.isfinite()},
    )
