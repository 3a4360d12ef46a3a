"""The stage-by-stage run of a model against transformers' own, on architectures of every kind."""

import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate, experts, sampling, sweep
from tensorroll_cli.calibration.devices import torch_session
from tensorroll_cli.calibration.network import Network
from tensorroll_cli.calibration.progress import SavedSteps
from tensorroll_cli.calibration.text import Text
from tensorroll_cli.runtime.journal import Section
from tensorroll_cli.statistics.file import StatisticsFile

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
KINDS = {
    "gpt2": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "gpt_oss": {"head_dim": 16, **EXPERTS},
    "mixtral": EXPERTS,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 32,
    },
}


def traced(folder):
    network = Network(open_model(folder), "tested", torch.device("cpu"))
    network.trace()
    return network


def swept(folder, tokens, monkeypatch, tied):
    monkeypatch.setattr(sweep, "draw", lambda probabilities, _: probabilities.argmax(-1))
    monkeypatch.setattr(sweep, "BATCH_TOKENS", 48)
    with torch_session(1):
        progress = SavedSteps(folder.parent / "scratch", Section(), lambda: None)
        found = sweep.Sweep(traced(folder), tokens, torch.zeros(tokens.shape), progress).statistics(tied)
        return {(one.name, one.number): one.statistics for one in found}


def assert_hessian(found, expected):
    assert_allclose(np.tril(found.hessian), np.tril(expected / 240), atol=1e-4 * float(expected.max() / 240))


@pytest.mark.parametrize("kind", KINDS)
def test_the_sweep_finds_what_one_whole_backward_pass_finds(kind, tmp_path, monkeypatch):
    folder, tokens = tiny.write_model(tmp_path / "model", kind, **KINDS[kind]), torch.randint(400, (5, 24))
    reference, seen = transformers.AutoModelForCausalLM.from_pretrained(folder), {}
    lookup, head = reference.get_input_embeddings(), reference.get_output_embeddings()
    found = swept(folder, tokens, monkeypatch, tied := lookup.weight is head.weight)

    for path, module in reference.named_modules():
        if getattr(module, "num_embeddings", 0) == tiny.VOCABULARY or type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_hook(
                lambda own, x, y, path=path: (y.retain_grad(), seen.update({own: (f"{path}.weight", x[0], y)}))[0]
            )
    logits = reference(tokens, use_cache=False).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum").backward()

    name, hidden, _ = seen.pop(head)
    cap, hidden = KINDS[kind].get("final_logit_softcapping"), hidden.detach().flatten(0, 1)
    slopes = 1 - (logits / cap) ** 2 if cap else KINDS[kind].get("logit_scale", 1)
    variances = (logits.softmax(-1) * (1 - logits.softmax(-1)) * slopes**2).detach()
    as_head = (hidden * variances.sum(1, keepdim=True)).T @ hidden
    if not tied:
        assert_hessian(found[name, 0], as_head)
    for table in [own for own in seen if isinstance(own, torch.nn.Embedding)]:
        name, _, rows = seen.pop(table)
        gradient = rows.grad.reshape(120, -1) * float(getattr(table, "embed_scale", 1))
        assert_hessian(found[name, 0], gradient.T @ gradient + (as_head if tied and table is lookup else 0))
    assert len(seen) >= 6
    for name, x, y in seen.values():
        gradient, x = y.grad.reshape(120, -1), x.detach().reshape(120, -1)
        assert_hessian(found[name, 0], (x * gradient.square().sum(1, keepdim=True)).T @ x)
        assert_allclose(found[name, 0].shares, gradient.square().sum(0) / gradient.square().sum(), 1e-2, 1e-6)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_fused_expert_is_measured_on_its_own_tokens(kind, tmp_path, monkeypatch):
    """Two tokens reach at most four of eight experts. An expert's gradient lies in the span of its own inputs."""
    monkeypatch.setattr(experts.SharedTokens, "show_to_every_expert", lambda self: None)
    folder = tiny.write_model(tmp_path / "model", kind, **KINDS[kind] | {"num_local_experts": 8})
    found = swept(folder, tokens := torch.tensor([[7, 300]]), monkeypatch, False)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    logits = reference(tokens).logits[0]
    torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum").backward()
    reached = []
    for name, stack in reference.named_parameters():
        for number, gradient in enumerate(stack.grad if stack.dim() == 3 else ()):
            gradient, lower = (
                (gradient.T if kind == "gpt_oss" else gradient).numpy(),
                np.tril(found[name, number].hessian),
            )
            reached.append(lower.any())
            assert reached[-1] == gradient.any()
            span = np.linalg.eigh(lower)[1][:, -2:]
            assert_allclose(gradient @ span @ span.T, gradient, atol=0.02 * abs(gradient).max())
    assert len(reached) == 32 and 8 <= sum(reached) <= 16


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_expert_that_no_token_chose_borrows_its_layers(kind, tmp_path, monkeypatch):
    """Its first matrix then has the layer's inputs, and its second what the first makes of those."""
    folder = tiny.write_model(tmp_path / "model", kind, **KINDS[kind] | {"num_local_experts": 8})
    found, seen = swept(folder, tokens := torch.tensor([[7, 300]]), monkeypatch, False), []
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    module = reference.get_submodule(path := "model.layers.1.mlp.experts")
    module.register_forward_pre_hook(lambda _, args: seen.extend(args))
    with torch.no_grad():
        reference(tokens)
        idle, (states, chosen, _) = min({*range(8)} - {*seen[1].flatten().tolist()}), seen
        weights = module.gate_up_proj[idle]
        mixed = states @ weights + module.gate_up_proj_bias[idle] if kind == "gpt_oss" else states @ weights.T
        inner = module._apply_gate(mixed)
    for name, inputs in (("gate_up_proj", states), ("down_proj", inner)):
        ours, expected = np.tril(found[f"{path}.{name}", idle].hessian), np.tril(inputs.T @ inputs)
        assert_allclose(ours / ours.trace(), expected / expected.trace(), atol=1e-5)
        assert 0 < ours.trace() < max(found[f"{path}.{name}", int(at)].hessian.trace() for at in chosen.flatten())


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
def test_no_product_outlives_its_batch(kind, tmp_path, monkeypatch):
    results, watching = [], Network.watching

    def noting(network, seen):
        return watching(network, lambda product: (results.append(weakref.ref(product.result)), seen(product)))

    monkeypatch.setattr(Network, "watching", noting)
    swept(tiny.write_model(tmp_path / "model", kind, **KINDS[kind]), torch.randint(400, (5, 24)), monkeypatch, False)
    gc.collect()
    assert len(results) > 30 and not any(one() is not None for one in results)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "gemma2", "mixtral"])
def test_inputs_kept_while_writing_are_those_of_a_pass_over_the_text(kind, tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "model", kind, **KINDS[kind])
    tokens, progress = (
        sampling.opened_with([[5], [7, 8], [9], [4], [6]], 24),
        SavedSteps(tmp_path / "kept", Section(), lambda: None),
    )
    with torch_session(1):
        network = traced(folder)
        assert sampling.write_text(network, tokens, torch.rand(23, 5), progress, 10**9)
        expected = swept(folder, tokens, monkeypatch, False)
        for one in sweep.Sweep(network, tokens, torch.zeros(tokens.shape), progress, True).statistics(False):
            assert_hessian(one.statistics, 240 * expected[one.name, one.number].hessian)


@pytest.mark.parametrize(
    ("kind", "spare_bytes"),
    [("qwen3", 0), ("qwen3", 10**9), ("gemma2", 0), ("lfm2", 0), ("mamba", 10**9), ("gemma4_text", 10**9)],
)
def test_the_model_continues_each_opening_as_it_would_without_a_cache(kind, monkeypatch, tmp_path, spare_bytes):
    folder = tiny.write_model(tmp_path / "model", kind, **KINDS[kind])
    monkeypatch.setattr(sampling, "draw", lambda probabilities, _: probabilities.argmax(-1))
    with torch_session(1):
        tokens, progress = (
            sampling.opened_with([[5], [7, 8, 9]], 20),
            SavedSteps(tmp_path / "kept", Section(), lambda: None),
        )
        sampling.write_text(traced(folder), tokens, torch.zeros(19, 2), progress, spare_bytes)
        greedy = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits.argmax(-1)
    assert tokens[1, :3].tolist() == [7, 8, 9] and torch.equal(tokens[:, 3:], greedy[:, 2:-1])


def test_a_quarter_of_the_openings_start_a_chat(original):
    assert Text(open_model(original), tiny.VOCABULARY).openings(64).count([2]) == 16


def test_the_text_part_of_a_vision_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "LENGTH", 8)
    text = transformers.AutoConfig.from_pretrained(folder := tiny.write_model(tmp_path / "model"))
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=415)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    cli("calibrate", folder, "-o", "m.stats")
    matrices = StatisticsFile(tmp_path / "m.stats").manifest.matrices
    assert len(matrices) == 2 + 2 * 7
    assert all("language_model" in name and one.samples for name, one in matrices.items())


@pytest.mark.parametrize("model_type", ["homemade", "llama"])
def test_a_checkpoints_own_code_is_never_run(cli, model, tmp_path, model_type, monkeypatch):
    monkeypatch.setattr(calibrate, "LENGTH", 8)
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Thing")
    tiny.edit_json(model / "config.json", model_type=model_type, auto_map=classes)
    said = cli("calibrate", model, "-o", "m.stats", status=2 * (model_type == "homemade")).stderr
    assert ("own code is never run" in said) == (model_type == "homemade") and not (tmp_path / "ran").exists()
