"""How far quantized models' predictions are from their source's."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..execution.reading import RestoredWeights
from ..models import Model
from ..runtime.errors import some
from ..runtime.jobs import Resources
from ..runtime.observer import stage, warn
from ..targets.artifact import Artifact
from .calibrate import checked_digests
from .network import Network, torch_session
from .scores import DEFAULT_TEXT, LENGTH, SEQUENCES, Evaluation, Score, default_text
from .sizes import Sizes, claim
from .text import Text
from .weights import source_values


def compare_all(
    restored: Sequence[RestoredWeights], model: Model, text: Path | None, resources: Resources
) -> Evaluation:
    """As llama-perplexity does, it scores the second half of each sequence, where there is context enough."""
    for weights in restored:
        if wrong := some(weights.differences()):
            path = weights.artifact.path
            warn(f"{path} differs from the source in {wrong}; these figures ignore that; its runtime will not")
    with torch_session(resources.threads) as device:
        network = Network(model, "evaluated", device)
        words, length = Text(model, network.shapes[network.embedding][0]), min(LENGTH, network.context)
        if text:
            tokens = words.file_windows(text, length, SEQUENCES, spread=False)
        else:
            tokens = words.windows(default_text(), "the default text", length, SEQUENCES, spread=True)
        tokens, half = tokens.to(device), tokens.shape[1] // 2
        if tokens.numel() < length:
            warn(f"{text}: it has only {tokens.numel()} tokens, so the figures are rough")
        labels = tokens[:, half + 1 :]
        claim(resources.memory, foreseen := Sizes(network, tokens.numel()).evaluating(length))
        checked_digests(network, resources)
        network.trace()
        if (footprint := Sizes(network, tokens.numel()).evaluating(length)) > foreseen:
            claim(resources.memory, footprint)
        source_states, scores = _states(network, "Source", tokens[:, :-1], half), []
        for weights in restored:
            network.use(weights.of)
            states = _states(network, "Quantized", tokens[:, :-1], half)
            head = (
                network.read(network.head) if (own := weights.own_head()) is None else torch.from_numpy(own).to(device)
            )
            source_head = network.weights.read([network.head], source_values)[network.head].to(device)
            rows = [
                _compare(network.logits.of(source, source_head), network.logits.of(ours, head), wanted)
                for source, ours, wanted in zip(source_states, states, labels, strict=True)
            ]
            del own, states, head, source_head
            divergence, same, surprise, source_surprise = torch.cat(rows, 1).double()
            scores.append(_score(weights.artifact, divergence, same, surprise))
    return Evaluation(
        against=model.source.name,
        text=str(text) if text else DEFAULT_TEXT,
        tokens=labels.numel(),
        tokens_sha256=hashlib.sha256(tokens.cpu().numpy().tobytes()).hexdigest(),
        device=device.type,
        perplexity=float(source_surprise.mean().exp()),
        artifacts=tuple(scores),
    )


def _states(network: Network, label: str, tokens: Tensor, first: int) -> list[Tensor]:
    """The head's inputs, for each sequence from a position on."""
    flow = torch.split(torch.empty(*tokens.shape, network.shapes[network.embedding][1], device=network.device), 1)
    network.embed(sequences := torch.split(tokens, 1), flow)
    with stage(label, len(network.stages), "stages") as advance:
        for held, run in network.stages:
            with network.holding(held):
                for own, states in zip(sequences, flow, strict=True):
                    states.copy_(run(own, states))
            advance(1)
    return [states[0, first:].clone() for states in flow]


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
