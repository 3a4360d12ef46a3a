"""An importance matrix serves the model that llama-imatrix measured, and no other."""

import families
import gguf
import pytest
import tiny
from outside import call

from tensorroll_cli import Budget, quantize


def mixture(experts):
    return lambda folder: families.write(folder, "mixtral", num_experts=experts, num_local_experts=experts)


MODELS = {
    "two layers": tiny.write_model,
    "three layers": lambda folder: tiny.write_model(folder, num_hidden_layers=3),
    "wider": lambda folder: tiny.write_model(folder, intermediate_size=512),
    "fused": lambda folder: tiny.write_model(folder, "phi3", pad_token_id=0),
    "four experts": mixture(4),
    "eight experts": mixture(8),
    "latent": lambda folder: families.write(folder, "deepseek_v3"),
    "tied": lambda folder: families.write(folder, "gemma4_text"),
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Gives the folder with a model's checkpoint, its GGUF file and its importance matrix."""
    root = tmp_path_factory.mktemp("measured")
    (text := root / "text.txt").write_text("".join(tiny.CORPUS))

    def folder_of(name):
        if not (folder := root / name).exists():
            quantize(MODELS[name](folder / "model"), folder / "m.gguf", Budget(type="F16"))
            run = ("-m", folder / "m.gguf", "-f", text, "-c", 32, "--chunks", 2, "-t", 1, "--process-output")
            call("llama-imatrix", *run, "-o", folder / "imatrix.gguf")
        return folder

    return folder_of


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ("eight experts", "four experts", "8 experts of blk.0"),
        ("four experts", "eight experts", "4 experts of blk.0"),
        ("three layers", "two layers", "values for blk.2"),
        ("two layers", "three layers", "2 of this model's 3 layers"),
        ("wider", "two layers", "512 values for blk.0.ffn_down.weight, not 256"),
        ("fused", "two layers", "lack blk.0.ffn_gate.weight"),
    ],
)
def test_another_models_is_refused(cli, measured, refused, theirs, ours, cause):
    asked = ("--bits", 12, "--imatrix", measured(theirs) / "imatrix.gguf")
    assert cause in refused(measured(ours) / "model", *asked)
    assert cause in refused(measured(ours) / "m.gguf", *asked)
    assert cause in cli("quantize", measured(ours) / "model", *asked, "-o", "m.safetensors", status=2).stderr


@pytest.mark.parametrize("name", ["four experts", "latent", "tied"])
@pytest.mark.parametrize("source", ["model", "m.gguf"])
def test_its_own_is_used(measured, built, name, source):
    model, imatrix = measured(name) / source, measured(name) / "imatrix.gguf"
    assert built(model, "--type", "Q4_0", "--imatrix", imatrix) != built(model, "--type", "Q4_0")


def test_one_from_a_conversion_that_fused_the_attention_serves_each_part(measured, built, tmp_path):
    folder, writer = measured("two layers"), gguf.GGUFWriter(tmp_path / "fused.gguf", "")
    for tensor in gguf.GGUFReader(folder / "imatrix.gguf").tensors:
        if "attn_k." not in tensor.name and "attn_v." not in tensor.name:
            writer.add_tensor(tensor.name.replace("attn_q.", "attn_qkv."), tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weights = []
    for imatrix in folder / "imatrix.gguf", tmp_path / "fused.gguf":
        (output := tmp_path / f"by-{imatrix.name}").write_bytes(
            built(folder / "model", "--type", "Q4_0", "--imatrix", imatrix)
        )
        weights.append([tensor.data.tobytes() for tensor in gguf.GGUFReader(output).tensors])
    assert weights[0] == weights[1]
