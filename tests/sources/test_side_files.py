"""What lies beside the weights reaches each target that can hold it; stale and absurd settings do not."""

import json
import subprocess
import tracemalloc

import pytest
import tiny
import transformers
from outside import metadata, tool
from tokenizers import Tokenizer, normalizers

TOOLS = "{{ tools }}"


@pytest.fixture
def folder(cli, tmp_path):
    """Runs `quantize` for compressed-tensors."""

    def run(model, status=0):
        return cli("quantize", model, "-o", "made", "--target", "compressed-tensors", "--type", "INT8", status=status)

    return run


@pytest.fixture
def templates(model):
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (model / "additional_chat_templates").mkdir()
    for name in ("tool_use", "caf\u00e9 rag"):
        (model / f"additional_chat_templates/{name}.jinja").write_text(TOOLS)
    return {"default": tiny.TEMPLATE, "tool_use": TOOLS, "caf\u00e9 rag": TOOLS}


def test_gguf_gets_the_templates_the_sampling_and_the_normalizer(model, templates, built, out):
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0.125, "repetition_penalty": 1.25}
    tiny.edit_json(model / "generation_config.json", **sampling, suppress_tokens=[7])
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    tokenizer.save(str(model / "tokenizer.json"))
    built(model)
    keys = metadata(out)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == (tiny.TEMPLATE, TOOLS)
    assert (keys["tokenizer.ggml.normalizer.nfc"], keys["tokenizer.ggml.suppress_tokens"]) == (True, [7])
    command = [tool("llama-completion"), "-m", out, "-p", "a", "-n", "1", "-t", "1", "-no-cnv"]
    runs = (subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL) for _ in range(5))
    # On a busy host, it may exit before its log is written out.
    log = next(run.stderr.decode(errors="replace") for run in runs if b"sampler chain" in run.stderr)
    for setting in ("temp = 0.600", "top_k = 20", "top_p = 1.000", "min_p = 0.125", "repeat_penalty = 1.250"):
        assert setting in log


def test_greedy_decoding_and_stop_strings(cli, model, out):
    tiny.edit_json(model / "generation_config.json", do_sample=False, temperature=0.6, top_k=-1, stop_strings=["Q:"])
    assert "Q:" in cli("quantize", model, "-o", out, "--type", "Q8_0").stderr
    assert [metadata(out)[f"general.sampling.{key}"] for key in ("temp", "top_k")] == [0, 0]


def test_a_folder_gets_its_subfolders_and_keeps_them_checked(cli, model, templates, folder, tmp_path):
    (model / "2_Dense").mkdir()
    (model / "2_Dense/model.safetensors").write_bytes(b"carried as it is")
    (model / "NOTICE.txt").write_text("ours")
    for _ in range(2):
        folder(model)
    made = tmp_path / "made"
    assert transformers.AutoTokenizer.from_pretrained(made).chat_template == templates
    for name in ("2_Dense/model.safetensors", "NOTICE.txt"):
        assert (made / name).read_bytes() == (model / name).read_bytes()
    assert cli.json("verify", made)["bytes"] == (made / "model.safetensors").stat().st_size
    (made / "additional_chat_templates/tool_use.jinja").write_text("edited")
    assert cli.json("verify", made, status=1)["problems"] == ["additional_chat_templates/tool_use.jinja has changed"]
    (made / "additional_chat_templates/mine.jinja").write_text("mine")
    assert "mine.jinja: tensorroll did not write it" in folder(model, status=2).stderr


def test_the_code_that_auto_map_names_is_copied_and_not_run(model, folder, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "some/repo--far.Model", "AutoTokenizer": ["../up.T", "gone.T"]}
    tiny.edit_json(model / "config.json", auto_map=classes)
    (model / "own.py").write_text("from .base import Config\n")
    (model / "base.py").write_text("open('ran', 'w').close()\nfrom transformers import LlamaConfig as Config\n")
    (model / "train.py").touch()
    (tmp_path / "up.py").touch()
    assert "gone.py is missing" in folder(model).stderr
    assert {path.name for path in (tmp_path / "made").glob("*.py")} == {"own.py", "base.py"}
    assert (tmp_path / "made/base.py").read_text() == (model / "base.py").read_text()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stale", [{"quant_method": "bitsandbytes", "load_in_4bit": True}, {"quant_method": "gptq"}])
def test_floats_under_a_stale_quantization_config(cli, model, built, refused, folder, out, tmp_path, stale):
    expected = built(model)
    tiny.edit_json(model / "config.json", quantization_config=stale)
    assert built(model) == expected
    folder(model)
    assert "load_in_4bit" not in json.loads((tmp_path / "made/config.json").read_text())["quantization_config"]
    for path in tmp_path.glob("out.gguf*"):
        path.unlink()
    tiny.edit_weights(model, lambda tensors: tensors.update({"lm_head.weight.absmax": tensors["lm_head.weight"] + 1}))
    assert f"already quantized ({stale['quant_method']})" in refused(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_window_layers": 2},
        {"max_window_layers": 1},
        {"max_window_layers": 0, "sliding_window": None},
        {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        {"max_window_layers": 2, "mlp_bias": True},
    ],
)
def test_a_window_counts_only_where_a_layer_slides(tmp_path, built, refused, folder, settings):
    model = tiny.write_model(tmp_path / "qwen", "qwen2")
    usual = (model / "config.json").read_text()
    changes = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None} | settings
    tiny.edit_json(model / "config.json", **changes)
    if "sliding_attention" in transformers.AutoConfig.from_pretrained(model).layer_types:
        assert "use_sliding_window gives layers a window of 8" in refused(model)
        folder(model)
    else:
        made = built(model)
        (model / "config.json").write_text(usual)
        assert made == built(model)


@pytest.mark.parametrize(
    ("file", "changes", "key"),
    [
        ("config.json", {"max_position_embeddings": 2**40}, "max_position_embeddings"),
        ("config.json", {"num_hidden_layers": 10**30}, "num_hidden_layers"),
        ("config.json", {"rms_norm_eps": 1e-60}, "rms_norm_eps"),
        ("config.json", {"rope_parameters": {"rope_theta": 1e300}}, "rope_theta"),
        ("config.json", {"rope_scaling": {"type": "linear", "factor": 1e-50}}, "factor"),
        ("generation_config.json", {"temperature": 1e60}, "temperature"),
        ("generation_config.json", {"top_k": 2**40}, "top_k"),
        ("tokenizer_config.json", {"added_tokens_decoder": {2**40: {"content": "<far>"}}}, "added_tokens_decoder"),
    ],
)
def test_absurd_numbers_are_named(model, refused, file, changes, key):
    tiny.edit_json(model / file, **changes)
    error = refused(model)
    assert f"/{file}" in error and key in error


def test_an_absurd_header_length_is_not_read(model, refused):
    with (model / "model.safetensors").open("r+b") as file:
        file.write((1_900_000_000).to_bytes(8, "little"))
        file.truncate(2_000_000_000)
    tracemalloc.start()
    error, peak = refused(model), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "model.safetensors: its header is damaged" in error and "1,900,000,000" in error and peak < 100e6
