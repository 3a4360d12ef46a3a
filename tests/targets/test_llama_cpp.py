"""llama.cpp is the judge of every architecture, tokenizer and format."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from outside import GPT2, SMOL, call, formats, llama_ids, llama_logits, metadata, real_model, weights

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.models.steps import RowsReordered

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
MODELS = {
    "llama": {"tokenizer": "smollm", "tie_word_embeddings": True},
    "llama-biases": {"tokenizer": "sentencepiece", "attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "llama-3": {"tokenizer": "llama-bpe", "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "llama-linear": {"tokenizer": "dbrx", "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama-yarn": {"tokenizer": "gpt-4o", "rope_parameters": YARN | {"attention_factor": 1.4}},
    "mistral": {"tokenizer": "sentencepiece-json", "dtype": torch.float16},
    "mistral-tekken": {"tokenizer": "tekken", "head_dim": 8, "sliding_window": None},
    "qwen2": {"tokenizer": "qwen2", "dtype": torch.bfloat16},
    "qwen2-yarn": {"tokenizer": "qwen2", "rope_parameters": YARN},
    "qwen3": {"tokenizer": "qwen2", "head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {"n_inner": 96},
    "gpt2-untied": {"tie_word_embeddings": False},
}
# Bounds on the relative error of the logits. In single precision only the order of sums differs, which goes by the
# processor: tiny models measure 0.5e-6 to 1.1e-6, and SmolLM2 1.9e-6.
SINGLE_PRECISION = 4e-6
# llama.cpp takes GELU from a half-precision table. These measure 3.9e-4, 3.6e-4, 8.2e-4 and 2.9e-3.
GELU_TABLE = {"gpt2": 6e-4, "gemma3_text": 6e-4, "gemma3": 1.3e-3, GPT2: 4.4e-3}


def activation_rounding(format):
    """llama.cpp rounds activations to suit the weights. Each bound is a quarter above the most that was measured."""
    floats = {"F32": SINGLE_PRECISION, "F16": 7.3e-4, "BF16": 5.8e-3}
    return floats[format.name] if format.block_size == 1 else {32: 0.023, 64: 0.023, 256: 0.03}[format.block_size]


def relative_miss(folder, artifact, text=tiny.PROBES[0]):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tiny.token_ids(folder, text)])).logits[0, -1].numpy()
    return np.linalg.norm(llama_logits(artifact, text) - expected) / np.linalg.norm(expected - expected.mean())


def assert_faithful(folder, artifact, tolerance):
    for text in tiny.PROBES:
        assert llama_ids(artifact, text) == tiny.token_ids(folder, text)
    assert relative_miss(folder, artifact) < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_gives_its_ids_and_logits(name, tmp_path, built, out):
    folder = tiny.write_model(tmp_path / "model", name.split("-")[0], **MODELS[name])
    built(folder, "--type", "F32")
    rule = MODELS[name].get("tokenizer", "gpt-2")
    assert metadata(out)["tokenizer.ggml.pre"] == ("default" if "piece" in rule else rule)
    assert_faithful(folder, out, GELU_TABLE.get(name.split("-")[0], SINGLE_PRECISION))


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_real_model_gives_its_ids_and_logits(name, built, out):
    folder = real_model(name)
    built(name, "--type", "F32")
    assert_faithful(folder, out, GELU_TABLE.get(name, 2 * SINGLE_PRECISION))
    out.unlink()


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_runs_as_it_decodes(name, model, built, out):
    # With smaller weights the attention is not so sharp that it magnifies each rounding.
    tiny.edit_weights(model, lambda tensors: [weight.div_(4) for weight in tensors.values() if weight.dim() == 2])
    if name.startswith("TQ"):
        tiny.edit_weights(model, tiny.make_ternary)
    built(model, "--type", name, "--set", f"embed={'F32' if name.startswith(('TQ', 'NV')) else name}")
    assert set(formats(out).values()) == {name, "F32"}
    stored, decoded = weights(out), {}
    for parameter in open_model(model).language("tested").parameters:
        order = next((step.order for step in parameter.steps if isinstance(step, RowsReordered)), [0])
        runs = stored[parameter.standard_name].reshape(-1, len(order), parameter.shape[-1])
        decoded[parameter.source.name] = torch.tensor(runs[:, np.argsort(order)].reshape(parameter.shape))
    tiny.edit_weights(model, lambda tensors: tensors.update(decoded))
    assert relative_miss(model, out) < activation_rounding(FORMATS[name])
    widened = out.with_stem("widened")
    call("llama-quantize", "--allow-requantize", out, widened, "F32", 1)
    assert relative_miss(model, widened) < SINGLE_PRECISION


def test_the_readme_command(cli, out):
    real_model(SMOL)
    cli("quantize", SMOL, "--size", "90MB", "-o", out)
    assert 0.99 * 90e6 <= out.stat().st_size <= 90e6
    prompt = ("-p", "Paris is the capital of", "-n", 4, "--temp", 0)
    assert "France" in call("llama-completion", "-m", out, "-no-cnv", *prompt)
    described = cli.json("inspect", out)["metadata"]
    assert (described["general.name"], described["general.license"]) == (SMOL, "apache-2.0")
    assert described["tensorroll.source_revision"] == real_model(SMOL).name
