"""GGUF sources of less usual kinds: with keys for each layer, with misleading names, in a folder, from the cache."""

import converted
import families
import gguf
import numpy as np
import pytest
import tiny
from outside import call, formats, llama_buffers, metadata

from tensorroll_cli import Budget, quantize
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.sources import open_checkpoint
from tensorroll_cli.targets.gguf import GgufTarget

WIDTH, HEAD = 256, 64
COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
MATRIX = {"blk.0.ffn_up.weight": (np.ones((32, 256), np.float32), "F16")}


def feed_forward(inner):
    return {"ffn_norm": (WIDTH,), "ffn_gate": (inner, WIDTH), "ffn_up": (inner, WIDTH), "ffn_down": (WIDTH, inner)}


def attention(heads):
    return {"attn_norm": (WIDTH,), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,), "attn_output": (WIDTH, heads * HEAD)}


def lfm2_layer(kv_heads):
    if not kv_heads:
        mixer = {"conv": (WIDTH, 3), "in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH)}
        return {"attn_norm": (WIDTH,)} | {f"shortconv.{name}": shape for name, shape in mixer.items()}
    narrow = (kv_heads * HEAD, WIDTH)
    return attention(4) | {"attn_q": (WIDTH, WIDTH), "attn_k": narrow, "attn_v": narrow}


def openelm_layer(heads, kv_heads, inner):
    return attention(heads) | {"attn_qkv": ((heads + 2 * kv_heads) * HEAD, WIDTH)} | feed_forward(inner)


HEADS = {"attention.key_length": HEAD, "attention.value_length": HEAD}
ARCHITECTURES = {
    "lfm2": (
        {"attention.head_count_kv": [0, 2, 0, 1], "shortconv.l_cache": 3},
        [lfm2_layer(kv_heads) | feed_forward(512) for kv_heads in (0, 2, 0, 1)],
    ),
    "lfm2 sliding": (
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "attention.sliding_window": 256},
        [lfm2_layer(kv_heads) | feed_forward(512) for kv_heads in (0, 2)],
    ),
    "openelm": (
        HEADS | {"attention.head_count": [4, 8], "attention.head_count_kv": [1, 2], "feed_forward_length": [256, 768]},
        [openelm_layer(4, 1, 256), openelm_layer(8, 2, 768)],
    ),
}


@pytest.fixture(scope="module")
def by_layer(original, tmp_path_factory):
    """A file of each architecture, with the tiny model's vocabulary."""
    folder, random = tmp_path_factory.mktemp("by_layer"), np.random.default_rng(0)
    quantize(original, folder / "tiny.gguf", Budget(type="F16"))
    vocabulary = {key: value for key, value in metadata(folder / "tiny.gguf").items() if key.startswith("tokenizer.")}
    for kind, (settings, layers) in ARCHITECTURES.items():
        architecture = kind.split()[0]
        usual = {"block_count": len(layers), "context_length": 8192, "embedding_length": WIDTH}
        usual |= {"feed_forward_length": 512, "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
        keys = vocabulary | {f"{architecture}.{key}": value for key, value in (usual | settings).items()}
        last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
        shapes = {"token_embd": (tiny.VOCABULARY, WIDTH), last_norm: (WIDTH,)}
        shapes |= {
            f"blk.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()
        }
        tensors = {
            f"{name}.weight": (random.normal(0, 0.1, shape).astype("f4"), "F16" if shape[1:] > (3,) else "F32")
            for name, shape in shapes.items()
        }
        converted.write(folder / f"{kind}.gguf", tensors, adding(keys), architecture)
    return folder


def adding(keys):
    def add(writer):
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)

    return add


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_preset_encodes_what_llama_quantize_does_in_as_many_bytes(by_layer, built, out, tmp_path, architecture):
    source, theirs = by_layer / f"{architecture}.gguf", tmp_path / "theirs.gguf"
    call("llama-quantize", source, theirs, "Q4_K_M", 1)
    assert 0.97 < len(built(source, "--preset", "Q4_K_M")) / theirs.stat().st_size < 1.002
    floats = [{name for name, kind in formats(path).items() if kind in ("F16", "F32")} for path in (out, theirs)]
    assert floats[0] == floats[1]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fit_counts_each_layers_own_heads(cli, by_layer, out, architecture):
    asked = ("--fit", "60MB", "--context", 4000, "-o", out)
    overhead = cli.json("quantize", by_layer / f"{architecture}.gguf", *asked)["artifacts"][0]["overhead"]
    cache, compute = llama_buffers(out, 4000)
    assert overhead["cache"] == pytest.approx(cache, abs=0.011 * 2**20)
    assert compute <= overhead["compute"] <= 2 * compute


def test_our_own_file_with_a_pattern_of_layers_is_counted_as_its_checkpoint_is(tmp_path, built, out):
    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    built(model := families.write(tmp_path / "model", "gemma4_text", **settings), "--type", "F16")
    assert len(set(metadata(out)["gemma4.attention.head_count_kv"])) == 2
    from_checkpoint, from_file = (GgufTarget(open_model(source)) for source in (model, out))
    assert from_file.overhead(4000) == from_checkpoint.overhead(4000)
    assert from_file.preset_bytes("Q4_K_M") == pytest.approx(from_checkpoint.preset_bytes("Q4_K_M"), rel=0.01)


@pytest.mark.parametrize("budget", ["--type Q4_0", "--bits 11 --formats Q4_0", "--preset Q4_0"])
def test_names_that_only_look_like_floats_and_those_that_are(tmp_path, built, out, budget):
    matrices = ["blk.0.indexer.attn_q_b", "blk.0.attn_conv_proj", "posnet.0.attn_q", "convnext.0.pw1", "a.conv_out"]
    floats = ["blk.0.indexer.k_proj", "blk.0.time_mix_w1", "blk.0.laurel_l", "blk.0.shortconv.conv", "v.sam.net_2"]
    tensors = {f"{name}.weight": MATRIX["blk.0.ffn_up.weight"] for name in (*matrices, *floats)}
    built(converted.write(tmp_path / "in.gguf", tensors), *budget.split())
    assert [name.removesuffix(".weight") for name, kind in formats(out).items() if kind == "F16"] == floats


def test_a_folder_stands_for_its_one_model(cli, tmp_path, built, refused, out):
    tensors = {f"blk.{number}.ffn_up.weight": MATRIX["blk.0.ffn_up.weight"] for number in range(3)}
    whole = built(converted.write(tmp_path / "in.gguf", tensors))
    (folder := tmp_path / "BF16").mkdir()
    converted.write(folder / "in.gguf", tensors, split_max_tensors=1)
    converted.write(folder / "mmproj-in.gguf", MATRIX)
    cli("quantize", folder, "--type", "Q4_0", "-o", folder / "small.gguf")
    assert built(folder) == whole
    for path in tmp_path.glob(f"{out.name}*"):
        path.unlink()
    (folder / "in-00001-of-00003.gguf").unlink()
    assert "in-00001-of-00003.gguf is missing" in refused(folder)
    converted.write(folder / "other.gguf", MATRIX)
    assert "several GGUF models" in refused(folder)


def test_a_big_endian_file_is_named(cli, tmp_path, refused):
    source = converted.write(tmp_path / "in.gguf", MATRIX, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refused(source)
    assert "big-endian" in cli("inspect", source, status=2).stderr


def test_a_file_named_by_a_commit_gets_its_models_name(tmp_path, monkeypatch, built, out):
    keys = {"general.name": COMMIT.title(), "general.finetune": COMMIT, "general.license": "null"}
    source = converted.write(tmp_path / "Tiny-Chat-F16.gguf", MATRIX, adding(keys))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert open_checkpoint(source).source.facts == {"name": "Tiny-Chat-F16"}

    (snapshot := tmp_path / "cache/models--someone--Tiny-Chat/snapshots" / COMMIT).mkdir(parents=True)
    assert open_checkpoint(source).source.facts == {"name": "someone/Tiny-Chat", "revision": COMMIT}
    built(source)
    assert {key: metadata(out).get(key) for key in keys} == dict.fromkeys(keys) | {"general.name": "someone/Tiny-Chat"}
    titled = converted.write(snapshot / "m.gguf", MATRIX, adding({"general.name": "Tiny Chat"}))
    assert open_checkpoint(titled).source.hub_id == "someone/Tiny-Chat"


@pytest.mark.parametrize("nothing", ["null", "~", "", "None", "[]", "[null]", "{a: b}", "[More Information Needed]"])
def test_a_cards_empty_fields_are_left_out(model, nothing):
    fields = ("license", "license_name", "license_link", "language", "tags", "base_model", "pipeline_tag")
    (model / "README.md").write_text("---\n" + "".join(f"{field}: {nothing}\n" for field in fields) + "---\n")
    source = open_checkpoint(model).source
    assert source.license is None and not any(source.card.model_dump().values())
