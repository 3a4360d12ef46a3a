"""`eval` on a container, against the logits of `load_model`."""

from importlib import import_module

import pytest
import torch
import transformers
from tiny import CORPUS, token_ids, write_model

import tensorroll_cli
from tensorroll_cli.calibration import evaluation
from tensorroll_cli.formats.forms import Leaf, Split
from tensorroll_cli.inference import packed_weight
from tensorroll_cli.inference.tensors import packed_if_possible
from tensorroll_cli.sources.tensor import Tensor
from tensorroll_cli.targets.artifact import Encoding, Restorable

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"logits_scaling": 2.0},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_eval_sees_what_the_packed_products_do(model_type, tmp_path, monkeypatch):
    source = write_model(tmp_path / "source", model_type, **MODELS[model_type])
    container, text = tmp_path / "model.safetensors", tmp_path / "text.txt"
    tensorroll_cli.quantize(source, container, tensorroll_cli.Budget(type="TCQ4"))
    text.write_text(" ".join(CORPUS[:4]), encoding="utf-8")
    # Every packed product is made a tenth too large, so that any weight which only one side decodes would show.
    multiplied = packed_weight.multiplied
    monkeypatch.setattr(packed_weight, "multiplied", lambda inputs, matrix: multiplied(inputs, matrix) * 1.1)
    monkeypatch.setattr(evaluation, "HEAD_ROWS", 50)
    running = tensorroll_cli.RunOptions(backend="cpu", threads=1)
    (score,) = tensorroll_cli.evaluate([container], source, text, running=running).artifacts

    tokens = torch.tensor(token_ids(source, text.read_text(encoding="utf-8")))
    half = len(tokens) // 2
    models = transformers.AutoModelForCausalLM.from_pretrained(source), tensorroll_cli.load_model(container)
    with torch.no_grad():
        wanted, packed = (model(tokens[None, :-1]).logits[0, half:].log_softmax(1) for model in models)
    divergence = (wanted.exp() * (wanted - packed)).sum(1).mean()
    perplexity = torch.nn.functional.nll_loss(packed, tokens[half + 1 :]).exp()
    assert (score.kl, score.perplexity) == pytest.approx((float(divergence), float(perplexity)), rel=2e-3)
    assert score.top_token_agreement == pytest.approx(float((wanted.argmax(1) == packed.argmax(1)).float().mean()))


def test_a_kept_score_is_not_taken_for_another_kind_of_product(tmp_path, monkeypatch):
    source, container = write_model(tmp_path / "source"), tmp_path / "model.safetensors"
    tensorroll_cli.quantize(source, container, tensorroll_cli.Budget(type="TCQ4"))
    kept_paths = []

    def interrupt(scorer, artifact, kept, scratch):
        kept_paths.append(kept)
        raise KeyboardInterrupt

    monkeypatch.setattr(import_module("tensorroll_cli.api.evaluate"), "_resumed", interrupt)
    for exact in ("0", "0", "1"):
        monkeypatch.setenv("TENSORROLL_EXACT_PRODUCTS", exact)
        with pytest.raises(KeyboardInterrupt):
            tensorroll_cli.evaluate([container], source)
    assert kept_paths[0] == kept_paths[1] != kept_paths[2]


@pytest.mark.parametrize(("format", "stays_packed"), [("TCQ4", True), ("INT4", False)])
def test_a_tensor_that_would_mostly_be_decoded_is_not_packed(format, stays_packed, tmp_path):
    """Its operator would take more memory than the cap allows for."""
    form = Split(axis=0, parts=(Split(axis=0, parts=(Leaf(format="TCQ4"), Leaf(format=format))), Leaf(format=format)))
    shape = 8192, 256
    size = form.bytes_of(shape)
    (path := tmp_path / "zeros").write_bytes(bytes(size))
    data = Tensor(name="zeros", dtype="U8", shape=(size,), path=path, offset=0, bytes=size)
    weight = packed_if_possible(Restorable("weight", "F32", shape, (Encoding(data, None, form, None),)))
    assert (weight is not None) == stays_packed
