"""Packed models against transformers on the folder that `restore` writes."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import edit_json, write_model
from torch.testing import assert_close

import tensorroll_cli
from tensorroll_cli import load_model, load_tokenizer
from tensorroll_cli.inference.packed_weight import PackedWeight
from tensorroll_cli.runtime import memory
from tensorroll_cli.runtime.errors import DamagedError, InputError

FIXTURES = Path(__file__).parent.parent / "fixtures"
TOKENS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
LANGUAGE_MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 16},
}


def quantized(source, **options):
    container = source.with_suffix(".safetensors")
    budget = tensorroll_cli.Budget(type="TCQ4")
    tensorroll_cli.quantize(source, container, budget, tensorroll_cli.PlanOptions(**options))
    return container


def restored(container, kind):
    folder = container.with_name("restored")
    tensorroll_cli.restore(container, f"{folder}/")
    return kind.from_pretrained(folder, dtype=torch.float32)


def packed_names(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if isinstance(weight, PackedWeight) and weight.packed}


def large_names(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if weight.numel() >= 4096 and "conv" not in name}


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    """So that a mistake cannot hide under the rounding to bytes."""
    monkeypatch.setenv("TENSORROLL_EXACT_PRODUCTS", "1")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("packed") / "source", tie_word_embeddings=True)
    edit_json(source / "generation_config.json", max_new_tokens=7)
    return quantized(source)


@pytest.fixture(scope="module")
def reference(llama):
    return restored(llama, transformers.AutoModelForCausalLM)


def test_freed_memory_goes_back_once_the_model_is_built(llama, monkeypatch):
    events = []
    monkeypatch.setattr(memory, "_glibc", lambda name, *_: events.append(name))
    monkeypatch.setattr("tensorroll_cli.inference.model.model_of", lambda *_: events.append("built"))
    load_model(llama)
    assert events[-2:] == ["built", "malloc_trim"]


@pytest.mark.parametrize("model_type", LANGUAGE_MODELS)
def test_a_language_model_stays_packed_and_computes_what_its_restored_folder_does(model_type, tmp_path):
    container = quantized(write_model(tmp_path / "source", model_type, **LANGUAGE_MODELS[model_type]))
    model = load_model(container)
    wanted = restored(container, transformers.AutoModelForCausalLM)
    assert type(model) is type(wanted)
    assert_close(model(TOKENS).logits, wanted(TOKENS).logits, **CLOSE)
    mask = torch.ones_like(TOKENS)
    mask[0, :4] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **settings), wanted.generate(TOKENS, **settings))
    assert packed_names(model) >= large_names(model)


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "WhisperForConditionalGeneration", "T5ForConditionalGeneration"])
def test_other_kinds_of_model_load_with_their_heads(kind, tmp_path):
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    inputs = {"input_ids": TOKENS}
    if kind is transformers.WhisperForConditionalGeneration:
        sizes |= {"decoder_layers": 1, "decoder_attention_heads": 4, "max_source_positions": 64, "pad_token_id": 0}
        inputs = {"input_features": torch.randn(2, 80, 128)}
    config = kind.config_class(**sizes)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    kind(config).save_pretrained(tmp_path / "source")
    container = quantized(tmp_path / "source")
    model = load_model(container)
    assert type(model) is kind
    assert_close(model(**inputs).logits, restored(container, kind)(**inputs).logits, **CLOSE)
    assert packed_names(model) >= {name for name in large_names(model) if "embed_positions" not in name}


def test_products_in_bytes_add_little_to_the_error_and_leave_the_values_exact(llama, reference, monkeypatch):
    monkeypatch.delenv("TENSORROLL_EXACT_PRODUCTS")
    model = load_model(llama)
    source = transformers.AutoModelForCausalLM.from_pretrained(llama.with_suffix(""), dtype=torch.float32)
    for tokens in (TOKENS, TOKENS[:, :1]):
        wanted = reference(tokens).logits
        stored_error = torch.dist(wanted, source(tokens).logits)
        # Bytes err by at most 0.016 of a product (see test_operators.py), and four bits by 0.07.
        assert 1e-3 < torch.dist(model(tokens).logits, wanted) / stored_error < 0.016 / 0.07
    assert_close(model.model.embed_tokens(TOKENS), reference.model.embed_tokens(TOKENS), atol=1e-6, rtol=0)
    assert packed_names(model) >= large_names(model)
    assert_close(model.lm_head.weight + 0, reference.lm_head.weight, atol=1e-6, rtol=0)


def test_a_pipeline_uses_the_carried_tokenizer_and_generation_config(llama, reference):
    model = load_model(llama)
    assert model.generation_config.max_new_tokens == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokenizers = load_tokenizer(llama), transformers.AutoTokenizer.from_pretrained(llama.with_suffix(""))
    assert tokenizers[0].name_or_path == str(llama)
    ours, theirs = (
        transformers.pipeline("text-generation", model=writer, tokenizer=tokenizer)(["The cat", "A"], do_sample=False)
        for writer, tokenizer in zip((model, reference), tokenizers, strict=True)
    )
    assert ours == theirs
    assert packed_names(model) >= large_names(model)


def test_a_weight_that_is_read_or_changed_behaves_as_a_plain_one(llama, reference):
    model = load_model(llama)
    wanted = copy.deepcopy(reference)
    for network in (model, wanted):
        network.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        network.model.layers[1].mlp.up_proj.weight.detach().T[3].zero_()
    assert_close(model.lm_head.weight[5:9] + 0, wanted.lm_head.weight[5:9], **CLOSE)
    assert_close(
        model.model.layers[0].mlp.down_proj.weight.numpy(),
        wanted.model.layers[0].mlp.down_proj.weight.detach().numpy(),
        **CLOSE,
    )
    assert_close(model(TOKENS).logits, wanted(TOKENS).logits, **CLOSE)
    assert_close(copy.deepcopy(model)(TOKENS).logits, wanted(TOKENS).logits, **CLOSE)
    assert_close(model.double()(TOKENS).logits, wanted.double()(TOKENS).logits, **CLOSE)


def test_inference_mode_and_idle_conversions_leave_weights_packed(llama, reference):
    with torch.inference_mode():
        model = load_model(llama).to("cpu").float()
        assert_close(model(TOKENS).logits, reference(TOKENS).logits, **CLOSE)
        assert model.state_dict().keys() == reference.state_dict().keys()
    assert packed_names(model) >= large_names(model)


def test_a_plain_expert_does_not_unpack_its_stack(llama, reference):
    stacks = []
    plain = torch.randn(256, 64, generator=torch.manual_seed(0))
    for model in (load_model(llama), reference):
        mlp = model.model.layers[0].mlp
        gates = torch.stack([mlp.gate_proj.weight.detach(), plain])
        stacks.append(torch.cat([gates, torch.stack([plain, mlp.up_proj.weight.detach()])], 1))
    for expert in (0, 1):
        assert_close(*(plain[:3] @ stack[expert].T for stack in stacks), **CLOSE)
    assert stacks[0].packed


def test_gradients_reach_the_inputs(llama, reference):
    gradients = []
    for model in (load_model(llama), reference):
        embedded = model.model.embed_tokens(TOKENS).detach().requires_grad_()
        gradients += torch.autograd.grad(model(inputs_embeds=embedded, labels=TOKENS).loss, embedded)
    assert_close(*gradients, **CLOSE)


def test_another_device_gets_plain_weights(llama):
    model = load_model(llama, device="meta")
    assert {(type(weight), weight.device.type) for weight in model.parameters()} == {(torch.nn.Parameter, "meta")}
    with pytest.raises(InputError, match="device 'abacus' cannot be used"):
        load_model(llama, device="abacus")


def test_saving_is_refused(llama, tmp_path):
    model = load_model(llama)
    for part in (model, model.model):
        with pytest.raises(InputError, match="tensorroll restore"):
            part.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_state_dict_is_written_with_its_values(llama, reference, tmp_path):
    torch.save(load_model(llama).state_dict(), tmp_path / "state.pt")
    assert_close(torch.load(tmp_path / "state.pt"), reference.state_dict(), **CLOSE)
    save_file(load_model(llama).model.state_dict(), tmp_path / "state.safetensors")
    assert_close(load_file(tmp_path / "state.safetensors"), dict(reference.model.state_dict()), **CLOSE)


def test_a_transpose_has_the_layout_of_a_plain_one(llama, reference):
    turned = load_model(llama).lm_head.weight.T
    assert not turned.is_contiguous()
    assert_close(turned.contiguous().view(-1), reference.lm_head.weight.T.contiguous().view(-1), **CLOSE)


def test_a_container_of_version_1_needs_a_config_that_suits_it(llama, reference, tmp_path):
    source = shutil.copytree(llama.with_suffix(""), tmp_path / "source")
    container = quantized(source, carry="off")
    with pytest.raises(InputError, match="config="):
        load_model(container)
    with pytest.raises(InputError, match="carries no tokenizer"):
        load_tokenizer(container)
    for config in (source, source / "config.json", reference.config):
        assert_close(load_model(container, config=config)(TOKENS).logits, reference(TOKENS).logits, **CLOSE)
    assert load_model(container, config=source).generation_config.max_new_tokens == 7
    for change in ({"num_hidden_layers": 3}, {"intermediate_size": 128}):
        with pytest.raises(InputError, match="lacks or holds in another shape"):
            load_model(container, config=transformers.AutoConfig.from_pretrained(source, **change))


def test_generation_settings_of_an_older_config_count(llama, tmp_path):
    source = shutil.copytree(llama.with_suffix(""), tmp_path / "source")
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", num_beams=3, attn_implementation="someone/kernel")
    model = load_model(quantized(source))
    assert model.generation_config.num_beams == 3
    assert model.config._attn_implementation == "sdpa"


def test_a_container_of_an_earlier_release_loads(tmp_path):
    container = Path(shutil.copy(FIXTURES / "0.6/carrying.safetensors", tmp_path))
    wanted = restored(container, transformers.AutoModelForCausalLM)
    tokens = TOKENS % wanted.config.vocab_size
    assert_close(load_model(container)(tokens).logits, wanted(tokens).logits, **CLOSE)


def test_a_fixture_of_version_1_loads():
    config = FIXTURES / "0.1/model"
    model = load_model(FIXTURES / "0.1/roll.safetensors", config=config)
    for name, values in load_file(FIXTURES / "0.1/roll-restored.safetensors").items():
        assert_close(model.get_parameter(name).to(values.dtype), values)


def test_code_that_a_config_names_is_never_run(llama, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="never run"):
        load_model(llama, config=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_damage_and_other_files_are_refused(llama, tmp_path):
    data = bytearray(llama.read_bytes())
    data[-100] ^= 1
    (tmp_path / "damaged.safetensors").write_bytes(data)
    with pytest.raises(DamagedError, match="checksum"):
        load_model(tmp_path / "damaged.safetensors")
    for other in (llama.with_suffix("") / "model.safetensors", FIXTURES / "0.2/folder", Path(__file__)):
        with pytest.raises(InputError, match="no roll container"):
            load_model(other)
    with pytest.raises(InputError, match="not a file"):
        load_tokenizer(tmp_path / "absent")
