"""Models that embed or classify text, judged by llama-embedding against transformers."""

import json

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from outside import call, metadata
from tokenizers import Tokenizer, processors

TEXT = tiny.PROBES[0]
MODULES = [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling", "Normalize")]


def saved_as(folder, kind, family="qwen3", **settings):
    """By a class that has no head to write text with. Its tokenizer appends a token that is not EOS."""
    tiny.write_model(folder, family, head_dim=16, tie_word_embeddings=False)
    model = kind.from_pretrained(folder, attn_implementation="eager", **settings).eval()
    model.save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|user|>", special_tokens=[("<|user|>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def pool(folder, modules=MODULES, **settings):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    if modules:
        (folder / "modules.json").write_text(json.dumps(modules))


def llama_output(path):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--embd-normalize", -1)
    printed = call("llama-embedding", "-m", path, "-p", TEXT, *exact, "--embd-output-format", "array")
    return [float(number) for number in printed.strip("[]\n").split(",")]


@pytest.mark.parametrize(
    ("family", "causal", "modules", "settings", "pooled"),
    [
        ("qwen3", True, MODULES, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, lambda x: x[-1]),
        ("qwen3", False, None, {"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        ("llama", False, MODULES, {"pooling_mode": "cls"}, lambda x: x[0]),
    ],
)
def test_an_embedding_model(tmp_path, built, out, family, causal, modules, settings, pooled):
    saved_as(folder := tmp_path / "embedder", transformers.AutoModel, family)
    tiny.edit_json(folder / "config.json", is_causal=causal)
    pool(folder, modules, **settings)
    built(folder, "--type", "F32")
    with torch.no_grad():
        source = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
        states = source(torch.tensor([tiny.token_ids(folder, TEXT)])).last_hidden_state[0]
    assert_allclose(llama_output(out), pooled(states), atol=2e-3)


def test_a_classifier(cli, tmp_path, built, out):
    labels, kind = dict(enumerate(["no", "maybe", "yes"])), transformers.AutoModelForSequenceClassification
    source = saved_as(folder := tmp_path / "classifier", kind, id2label=labels)
    built(folder, "--type", "F32")
    ids = torch.tensor([tiny.token_ids(folder, TEXT)])
    with torch.no_grad():
        expected = source(ids).logits[0]
    assert_allclose(llama_output(out)[:3], expected.softmax(0), atol=1e-3)
    assert metadata(out)["qwen3.classifier.output_labels"] == list(labels.values())
    cli("quantize", folder, "-o", "made", "--target", "compressed-tensors", "--type", "INT8")
    with torch.no_grad():
        assert_allclose(kind.from_pretrained(tmp_path / "made")(ids).logits[0], expected, atol=0.03)


@pytest.mark.parametrize(
    ("kind", "family", "labels", "cause"),
    [
        ("SequenceClassification", "llama", 2, "a head for SequenceClassification"),
        ("TokenClassification", "qwen3", 2, "a head for TokenClassification"),
        ("SequenceClassification", "qwen3", 1, "two or more"),
    ],
)
def test_heads_that_llama_cpp_cannot_run(tmp_path, refused, kind, family, labels, cause):
    saved_as(folder := tmp_path / "head", getattr(transformers, f"AutoModelFor{kind}"), family, num_labels=labels)
    assert cause in refused(folder)


def test_pooling_that_llama_cpp_cannot_run(model, refused):
    (model / "modules.json").write_text(json.dumps(MODULES))
    assert "calls for 1_Pooling/config.json" in refused(model)
    pool(model, pooling_mode_weightedmean_tokens=True)
    assert "pools by weightedmean_tokens" in refused(model)
    pool(model, pooling_mode="mean", include_prompt=False)
    assert "include_prompt is false" in refused(model)
    pool(model, [*MODULES, {"type": "sentence_transformers.models.Dense"}], pooling_mode="mean")
    assert "modules: Dense" in refused(model)
