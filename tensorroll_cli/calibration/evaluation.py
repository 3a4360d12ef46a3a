"""How far quantized models' predictions are from their source's."""

import hashlib
import inspect
import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from ..execution.reading import RestoredWeights
from ..models.language import LanguageModel
from ..runtime.errors import some
from ..runtime.jobs import Resources
from ..runtime.observer import stage, warn
from ..sources.scan import refuse_non_finite, scan
from ..targets.artifact import Artifact
from .network import Network, source_weights, torch_session
from .scores import Evaluation, Score
from .sizes import Sizes, claim
from .text import Text

SEQUENCES, LENGTH = 16, 512


def default_text(characters: int = 5 * SEQUENCES * LENGTH) -> str:
    """Prose and code that come with Python, in equal parts. Calibration's own text is written by the model."""
    topics = import_module("pydoc_data.topics").topics
    prose = "".join(topics[name] for name in ("objects", "execmodel", "types"))
    code = "".join(inspect.getsource(import_module(name))[-characters // 4 :] for name in ("bdb", "configparser"))
    return prose[: characters // 2] + code


def compare_all(
    restored: Sequence[RestoredWeights], language: LanguageModel, text: Path | None, resources: Resources
) -> Evaluation:
    """As llama-perplexity does, it scores the second half of each sequence, where there is context enough."""
    words = Text(language)
    for artifact in (weights.artifact for weights in restored):
        if wrong := some(artifact.differences(language)):
            warn(f"{artifact.path} differs from the source in {wrong}; these figures ignore that; its runtime will not")
    with torch_session(resources.threads) as device:
        network = Network(language, device)
        length = min(LENGTH, network.context)
        if text:
            tokens = words.file_windows(text, length, SEQUENCES, spread=False)
        else:
            tokens = words.windows(default_text(), "the default text", length, SEQUENCES, spread=True)
        tokens, half = tokens.to(device), tokens.shape[1] // 2
        if tokens.numel() < length:
            warn(f"{text}: it has only {tokens.numel()} tokens, so the figures are rough")
        labels = tokens[:, half + 1 :]
        claim(resources.memory, Sizes(network, tokens.numel()).evaluating(length))
        for name, found in scan([one.source for one in language.parameters], resources).items():
            refuse_non_finite(name, found.non_finite)
        source_states, scores = _states(network, "Source", tokens[:, :-1], half), []
        for weights in restored:
            network.use(weights.of)
            states = _states(network, "Quantized", tokens[:, :-1], half)
            head = torch.from_numpy(weights.of_head()).to(device)
            source_head = torch.from_numpy(source_weights(network.head or network.embedding)).to(device)
            rows = [
                _compare(source @ source_head.T, ours @ head.T, wanted)
                for source, ours, wanted in zip(source_states, states, labels, strict=True)
            ]
            del states, head, source_head
            divergence, same, surprise, source_surprise = torch.cat(rows, 1).double()
            scores.append(_score(weights.artifact, divergence, same, surprise))
    return Evaluation(
        against=language.checkpoint.source.name,
        text=str(text) if text else "Python's reference manual and standard library",
        tokens=labels.numel(),
        tokens_sha256=hashlib.sha256(tokens.cpu().numpy().tobytes()).hexdigest(),
        device=device.type,
        perplexity=float(source_surprise.mean().exp()),
        artifacts=tuple(scores),
    )


def _states(network: Network, label: str, tokens: Tensor, first: int) -> list[Tensor]:
    """The head's inputs, for each sequence from a position on."""
    flow = torch.split(torch.empty(*tokens.shape, network.embedding.shape[1], device=network.device), 1)
    network.embed(torch.split(tokens, 1), flow)
    with stage(label, len(network.layers), "blocks") as advance:
        for layer, parameters in enumerate(network.layers):
            with network.holding(parameters):
                for states in flow:
                    states.copy_(network.through(layer, states))
            advance(1)
    return [network.final_norm(states[0, first:]) for states in flow]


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
