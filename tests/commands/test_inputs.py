"""What people really bring, given to every command, for every target."""

import json
import shutil

import doctored
import numpy as np
import pytest
import tiny
import torch
from rolls import restored
from safetensors.torch import load_file, save_file

import tensorroll_cli as tensorroll
from tensorroll_cli.calibration import calibrate

DOWN, UP = "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.up_proj.weight"
EMBEDDING, HEAD, WEIGHTS = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors"
SUFFIXES = {"gguf": ".gguf", "roll": ".safetensors", "compressed-tensors": "", "mlx": ""}
TYPES = {"gguf": "Q8_0", "roll": "INT8", "compressed-tensors": "INT8", "mlx": "AFFINE8:32"}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"
NAME = "[bold]../'\"<script>\x1b[31m"
every_target = pytest.mark.parametrize("target", SUFFIXES)
single_files = pytest.mark.parametrize("target", ["gguf", "roll"])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model with rows of 32 and 172, a text, statistics, and each stage's output for each target."""
    folder = tmp_path_factory.mktemp("made")
    sizes = {"hidden_size": 32, "intermediate_size": 172, "num_hidden_layers": 1, "tie_word_embeddings": False}
    model = tiny.write_model(folder / "model", dtype=torch.bfloat16, **sizes)
    (folder / "text.txt").write_text("\n".join(tiny.CORPUS[:4]), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "LENGTH", 32)
        tensorroll.calibrate(model, folder / "m.stats", folder / "text.txt")
        for target, suffix in SUFFIXES.items():
            plan = tensorroll.plan(model, tensorroll.Budget(type=TYPES[target]), tensorroll.PlanOptions(target=target))
            plan.write(folder / f"{target}-plan.json")
            (ir := tensorroll.build_ir(plan)).write(folder / f"{target}-ir.json")
            tensorroll.lower(ir, "cpu").write(folder / f"{target}-program")
            tensorroll.run(ir, folder / f"{target}{suffix}")
        yield folder


@pytest.fixture
def model(made, tmp_path):
    return shutil.copytree(made / "model", tmp_path / "model")


def commands(made, model, target):
    """Every command that takes a checkpoint. What they write is named out*."""
    out, budget, text = f"out{SUFFIXES[target]}", ("--type", TYPES[target]), ("--text", made / "text.txt")
    plan, ir, program = (made / f"{target}-{stage}" for stage in ("plan.json", "ir.json", "program"))
    return {
        "quantize": ("quantize", model, *budget, "--target", target, "-o", out),
        "plan": ("plan", model, *budget, "--target", target, "-o", "out-plan.json"),
        "build-ir": ("build-ir", plan, "--model", model, "-o", "out-ir.json"),
        "lower": ("lower", ir, "--model", model, "-o", "out-program"),
        "run a plan": ("run", plan, "--model", model, "-o", out),
        "run an IR": ("run", ir, "--model", model, "-o", out),
        "run a program": ("run", program, "--model", model, "-o", out),
        "calibrate": ("calibrate", model, *text, "-o", "out.stats"),
        "eval": ("eval", made / f"{target}{SUFFIXES[target]}", "--against", model, *text),
        "inspect": ("inspect", model),
    }


def weights_of(artifact):
    return artifact / WEIGHTS if artifact.is_dir() else artifact


def staged(cli, made, model, target, *options):
    """Through the four stages, with a look at each result. Gives the restored tensors and all that was said."""
    out, words = made.cwd() / f"out{SUFFIXES[target]}", commands(made, model, target)["plan"]
    results = [
        cli(*words, *options),
        cli("build-ir", "out-plan.json", "-o", "out-ir.json"),
        cli("lower", "out-ir.json", "-o", "out-program"),
        cli("run", "out-program", "-o", out),
        cli("verify", out),
        *(cli("inspect", path) for path in ("out-plan.json", "out-ir.json", "out-program", out, f"{out}.run.json")),
    ]
    return restored(cli, out), "".join(result.output for result in results)


def rewrite(change):
    return lambda model: (model / WEIGHTS).write_bytes(change((model / WEIGHTS).read_bytes()))


def lose_a_shard(model):
    tiny.split_into_shards(model)
    (model / "model-00002-of-00002.safetensors").unlink()


def repeat_without_an_index(model):
    shutil.copy(model / WEIGHTS, model / "consolidated.safetensors")
    (model / WEIGHTS).rename(model / "model-00001-of-00001.safetensors")


def become_an_adapter(model):
    (model / "config.json").unlink()
    tiny.edit_json(model / "adapter_config.json", base_model_name_or_path="/gone/base")
    save_file({"q_proj.lora_A.weight": torch.ones(4, 32)}, model / WEIGHTS)


def become_gptq(model):
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "gptq"})
    tiny.edit_weights(model, lambda tensors: tensors.update({DOWN.replace("weight", "qweight"): tensors.pop(DOWN)}))


@every_target
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite(lambda data: LFS), "git lfs pull"),
        (rewrite(lambda data: b""), "empty"),
        (rewrite(lambda data: data[:-1]), "cut short"),
        (lambda model: (model / WEIGHTS).rename(model / "pytorch_model.bin"), "pickles are never loaded"),
        (lose_a_shard, "model-00002-of-00002.safetensors, which is missing"),
        (repeat_without_an_index, "is in both"),
    ],
)
def test_every_command_refuses_a_broken_checkpoint(cli, made, model, tmp_path, target, damage, message):
    damage(model)
    for name, words in commands(made, model, target).items():
        assert message in (said := cli(*words, status=2).stderr) and str(model) in said, name
    assert not list(tmp_path.glob("out*"))


@every_target
@pytest.mark.parametrize(("change", "message"), [(become_an_adapter, "LoRA adapter"), (become_gptq, "(gptq)")])
def test_every_command_names_what_is_not_a_full_model(cli, made, model, target, change, message):
    change(model)
    refusing = commands(made, model, target)
    assert message in cli(*refusing.pop("inspect")).stdout
    for name, words in refusing.items():
        assert message in cli(*words, status=2).stderr, name


@pytest.mark.parametrize("target", [target for target in SUFFIXES if target != "gguf"])
def test_our_own_output_is_no_checkpoint(cli, made, target):
    refusing = commands(made, made / f"{target}{SUFFIXES[target]}", target)
    assert cli.json(*refusing.pop("inspect"))["kind"] == target
    for name, words in refusing.items():
        assert "already" in cli(*words, status=2).stderr, name


@single_files
@pytest.mark.parametrize(("data", "message"), [(LFS, "git lfs pull"), (b"", "empty"), (b"PK\3\4" * 9, "pickle")])
def test_an_artifact_that_is_not_one(cli, made, tmp_path, target, data, message):
    (path := tmp_path / f"fake{SUFFIXES[target]}").write_bytes(data)
    for words in (("inspect",), ("eval", "--against", made / "model"), ("restore", "-o", "o.safetensors"), ("verify",)):
        assert message in (said := cli(*words, path, status=2).stderr) and path.name in said, words[0]


def test_what_is_no_language_model_is_not_refused_in_the_name_of_gguf(cli, model):
    tiny.edit_json(model / "config.json", model_type="bert", architectures=["BertModel"])
    cli("quantize", model, "--type", "Q8_0", "-o", "bert.safetensors")
    for words, purpose in (
        (("eval", "bert.safetensors", "--against", model), "evaluated"),
        (("calibrate", model, "-o", "bert.stats"), "calibrated"),
    ):
        assert f"'bert' cannot be {purpose}" in (said := cli(*words, status=2).stderr) and "GGUF" not in said


@every_target
def test_an_artifact_cut_short(cli, made, tmp_path, target):
    name = f"{target}{SUFFIXES[target]}"
    (shutil.copytree if (made / name).is_dir() else shutil.copy)(made / name, tmp_path / name)
    weights_of(tmp_path / name).write_bytes(weights_of(made / name).read_bytes()[:-40000])
    assert "cut short" in cli("verify", name, status=1).stderr
    for words in (("inspect",), ("eval", "--against", made / "model"), ("restore", "-o", "out.safetensors")):
        assert "cut short" in cli(*words, name, status=2).stderr, words[0]


@every_target
def test_shards_in_a_hub_cache_with_an_odd_path_and_windows_files(cli, made, model, tmp_path, target):
    tiny.split_into_shards(model)
    shutil.copy(made / "model" / WEIGHTS, model / "consolidated.safetensors")
    for path in model.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (snapshot := tmp_path / "d\u00e9j\u00e0 vu [1]" / "model").mkdir(parents=True)
    for number, path in enumerate(list(model.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(tmp_path / f"blob{number}"))
    weights = weights_of(made / f"{target}{SUFFIXES[target]}").read_bytes()[-40_000:]
    for name, words in commands(made, snapshot, target).items():
        assert "consolidated.safetensors" in cli(*words).stderr, name
        if name.startswith(("run", "quantize")):
            assert weights_of(tmp_path / words[-1]).read_bytes().endswith(weights), name
    assert (tmp_path / "out.stats").read_bytes() == (made / "m.stats").read_bytes()


@every_target
def test_buffers_unknown_tensors_odd_shapes_and_names(cli, made, model, tmp_path, target):
    exact = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril().bool(), "step": torch.tensor(3), "no": torch.zeros(0, 256)}
    odd = exact | {NAME: torch.ones(2, 3, 3, 3, 5), "experts": torch.ones(3, 4, 576), "extra": torch.ones(8, 32)}
    tiny.edit_weights(model, lambda tensors: tensors.update(odd))
    back, said = staged(cli, made, model, target)
    plan, source = json.loads((tmp_path / "out-plan.json").read_text()), load_file(model / WEIGHTS)
    dropped = set() if target == "roll" else odd.keys()
    assert plan["dropped"].keys() == dropped and all(plan["dropped"].values())
    assert back.keys() == plan["tensors"].keys() == source.keys() - plan["dropped"].keys()
    assert all((back[name].shape, back[name].dtype) == (source[name].shape, source[name].dtype) for name in back)
    assert all(torch.equal(back[name], exact[name]) for name in exact.keys() & back.keys())
    assert NAME.replace("\x1b", r"\x1b") in said and "\x1b" not in said
    cli(*commands(made, model, target)["calibrate"])
    scores = cli.json("eval", f"out{SUFFIXES[target]}", "--against", model, "--text", made / "text.txt")
    assert scores["artifacts"][0]["kl"] < 0.01


@every_target
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm.weight", "model.layers.0.mlp.scale"])
def test_an_unknown_weight_in_a_layer_suits_only_the_container(cli, model, target, name):
    tiny.edit_weights(model, lambda tensors: tensors.update({name: torch.ones(16)}))
    asked = ("--target", target, "--type", TYPES[target], "-o", f"out{SUFFIXES[target]}")
    if target == "roll":
        cli("quantize", model, *asked)
        assert name in cli("inspect", "out.safetensors", "--json").stdout
    else:
        assert name in cli("quantize", model, *asked, status=2).stderr


@every_target
@pytest.mark.parametrize("head", ["absent", "equal"])
def test_tied_heads_are_stored_once(cli, made, model, tmp_path, target, head):
    tiny.edit_json(model / "config.json", tie_word_embeddings=head == "absent")
    tiny.edit_weights(model, lambda t: t.pop(HEAD) if head == "absent" else t[HEAD].copy_(t[EMBEDDING]))
    back, _ = staged(cli, made, model, target)
    assert HEAD not in back if head == "absent" else torch.equal(back[HEAD], back[EMBEDDING])
    untied = json.loads((made / f"{target}-plan.json").read_text())["weights"]
    assert cli.json("inspect", "out-plan.json")["weights"] == untied - tiny.VOCABULARY * 32
    scores = cli.json("eval", f"out{SUFFIXES[target]}", "--against", model, "--text", made / "text.txt")
    assert scores["artifacts"][0]["kl"] < 0.01


@every_target
@pytest.mark.parametrize("command", ["quantize", "plan"])
def test_an_impossible_budget(cli, made, tmp_path, target, command):
    out = f"out{SUFFIXES[target] if command == 'quantize' else '.json'}"
    said = cli(command, made / "model", "--target", target, "--size", "1kB", "-o", out, status=2).stderr
    assert "give at least --size" in said and not list(tmp_path.iterdir())


@every_target
def test_degenerate_and_large_values(cli, made, model, target):
    def change(tensors):
        tensors[UP][:3] = torch.tensor([[0], [0.5], [1e-38]])
        tensors[UP.replace("up", "gate")].zero_()
        tensors[HEAD][5, 5] = 2.0**40

    tiny.edit_weights(model, change)
    back, _ = staged(cli, made, model, target)
    assert all(values.isfinite().all() for values in back.values())
    assert back[HEAD][5, 5].item() == pytest.approx(2.0**40, rel=0.01)
    assert torch.allclose(back[UP], load_file(model / WEIGHTS)[UP], atol=0.02)


@every_target
def test_a_weight_that_is_not_a_number(cli, made, model, tmp_path, target):
    tiny.edit_weights(model, lambda tensors: tensors[UP][3, 3].fill_(torch.nan))
    for name in ("quantize", "plan", "calibrate", "eval"):
        assert f"{UP}: 1 of its values" in cli(*commands(made, model, target)[name], status=2).stderr, name
    words = ("run", "short.json", "--model", model, "-o", out := tmp_path / f"out{SUFFIXES[target]}")
    tiny.edit_json(tmp_path / "short.json", **{UP: {"decision": "QUANTIZE"}})
    assert f"{UP}: 1 of its values" in cli(*words, status=2).stderr
    tiny.edit_json(tmp_path / "short.json", **{UP: {"decision": "PRESERVE"}})
    assert UP in cli(*words).stderr and restored(cli, out)[UP][3, 3].isnan()


@pytest.mark.parametrize(
    ("factor", "too_thin"),
    [(0, True), (np.arange(32) % 2, False), (np.nan, True)],
    ids=["unreached", "dead columns", "not a number"],
)
def test_thin_calibration_of_a_container(cli, made, tmp_path, factor, too_thin):
    source = load_file(made / "model" / WEIGHTS)
    doctored.rewrite(made / "m.stats", tmp_path / "thin.stats", lambda hessian: (hessian * factor).T * factor, UP)
    back, said = staged(cli, made, made / "model", "roll", "--stats", "thin.stats")
    assert torch.allclose(back[UP], source[UP], atol=0.05)
    assert (f"{UP}: the calibration is too thin" in said) == too_thin


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", {"added_tokens": [{"id": 500, "content": "<new>"}]}, "501 tokens"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "--pre-tokenizer"),
        ("config.json", {"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ("config.json", {"tie_word_embeddings": "perhaps"}, "tie_word_embeddings"),
    ],
)
def test_what_only_gguf_carries_is_refused_only_for_gguf(cli, made, model, tmp_path, file, change, message):
    tiny.edit_json(model / file, **change)
    for name in ("quantize", "plan", "lower", "run a plan", "run an IR"):
        assert message in cli(*commands(made, model, "gguf")[name], status=2).stderr, name
    cli(*commands(made, model, "roll")["quantize"])
    found, expected = (tensorroll.load(path) for path in (tmp_path / "out.safetensors", made / "roll.safetensors"))
    assert {name: one.tobytes() for name, one in found.items()} == {
        name: one.tobytes() for name, one in expected.items()
    }


def test_calibrate_and_eval_count_the_tokens_too(cli, made, model):
    vocabulary = json.loads((model / "tokenizer.json").read_text("utf-8"))["model"]
    vocabulary["vocab"]["Th"] = vocabulary["vocab"]["The"] = vocabulary["vocab"]["T"] = 500
    tiny.edit_json(model / "tokenizer.json", model=vocabulary)
    for name in ("calibrate", "eval"):
        assert "501 tokens" in cli(*commands(made, model, "gguf")[name], status=2).stderr, name


def test_calibrate_and_eval_take_every_spelling_of_a_config(cli, made, model, tmp_path):
    expected = cli.json(*commands(made, model, "gguf")["eval"])["artifacts"]
    config = model / "config.json"
    tiny.edit_json(config, remove=["rope_parameters"], rope_theta=10000, pad_token_id=-1, eos_token_id=[1, 2])
    config.write_text(f'{{"model_type": "llava", "text_config": {config.read_text()}}}')
    assert cli.json(*commands(made, model, "gguf")["eval"])["artifacts"] == expected
    cli(*commands(made, model, "gguf")["calibrate"])
    assert (tmp_path / "out.stats").read_bytes() == (made / "m.stats").read_bytes()


@every_target
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("stage", ["plan.json", "ir.json", "program/program.json"])
def test_documents_as_windows_saves_them(cli, made, tmp_path, target, stage, encoding):
    shutil.copytree(made / f"{target}-program", tmp_path / f"{target}-program")
    text = (made / f"{target}-{stage}").read_text()
    if stage != "program/program.json":
        text = text.replace(TYPES[target], TYPES[target].lower()).replace("QUANTIZE", "quantize")
        text = text.replace(f'"target": "{target}"', f'"target": "{target.upper()}"')
    (path := tmp_path / f"{target}-{stage}").write_text(text, encoding, newline="\r\n")
    cli("run", path, "-o", out := f"{target}{SUFFIXES[target]}")
    assert weights_of(tmp_path / out).read_bytes() == weights_of(made / out).read_bytes()
    assert cli.json("inspect", path)["kind"] in stage


@every_target
@pytest.mark.parametrize(("stage", "command"), [("plan", "build-ir"), ("plan", "run"), ("ir", "lower"), ("ir", "run")])
def test_a_misspelling_gets_the_nearest_name(cli, made, tmp_path, target, stage, command):
    text = (made / f"{target}-{stage}.json").read_text()
    for right, wrong in (("format", "fromat"), (UP, UP.replace("proj", "porj")), ("QUANTIZE", "QUANTISE")):
        (tmp_path / "edited.json").write_text(text.replace(f'"{right}"', f'"{wrong}"'))
        assert f"did you mean {right}?" in cli(command, "edited.json", "-o", "out", status=2).stderr
