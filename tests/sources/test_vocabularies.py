"""Each kind of tokenizer file, judged by the library that wrote it and by llama.cpp."""

import base64
import json
import re
import subprocess

import pytest
import tiny
import transformers
from outside import call, llama_ids, metadata, tool
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tensorroll_cli.sources import open_checkpoint
from tensorroll_cli.sources.special_tokens import special_tokens
from tensorroll_cli.sources.tokenizer import read_tokenizer

TEXT = "".join(tiny.PROBES) + " \uff21\ufb01 \u0939\u093f\u0902\u0926\u0940 \u20ac\u20ac."
UNIGRAM = {"model_type": "unigram", "byte_fallback": False, "vocab_size": 90, "hard_vocab_limit": False}
NORMALIZING = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}


@pytest.fixture
def bare(model):
    """With no tokenizer, and no ids in its configs."""
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (model / name).unlink()
    tiny.edit_json(model / "config.json", bos_token_id=None, eos_token_id=None)
    return model


def with_pieces(folder, **settings):
    (folder / "tokenizer.model").write_bytes(proto := tiny.train_sentencepiece(**settings))
    return SentencePieceProcessor(model_proto=proto)


def loaded(path):
    """What llama.cpp says of a file as it loads it: the end of a turn, and every token that stops it."""
    log = subprocess.run([tool("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True, text=True).stderr
    return re.findall(r"EOT token += \d+ '(.*)'", log), set(re.findall(r"EOG token += \d+ '(.*)'", log))


def append_tokens(folder, *texts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(texts))
    tokenizer.save(str(folder / "tokenizer.json"))
    return [tokenizer.token_to_id(text) for text in texts]


@pytest.mark.parametrize("rule", ["qwen35", "deepseek-v3"])
def test_split_rules_are_recognised(model, built, out, rule):
    tiny.write_byte_level(model, rule)
    built(model)
    assert metadata(out)["tokenizer.ggml.pre"] == rule
    assert llama_ids(out, TEXT) == tiny.token_ids(model, TEXT)


@pytest.mark.parametrize(
    "settings",
    [
        UNIGRAM,
        UNIGRAM | NORMALIZING,
        UNIGRAM | {"model_type": "char", "bos_id": -1, "add_dummy_prefix": False},
        {"unk_id": 3, "bos_id": 2, "eos_id": 1, "pad_id": 0, "control_symbols": ["<c>"]},
        {"user_defined_symbols": ["lazy"], "add_dummy_prefix": False},
    ],
)
def test_all_that_a_sentencepiece_model_states(bare, built, out, settings):
    pieces = with_pieces(bare, **settings)
    built(bare)
    keys, stated = metadata(out), sentencepiece_model_pb2.ModelProto.FromString(pieces.serialized_model_proto())
    assert llama_ids(out, TEXT) == pieces.encode(TEXT, add_bos=pieces.bos_id() >= 0)
    assert keys["tokenizer.ggml.token_type"][: len(stated.pieces)] == [piece.type for piece in stated.pieces]
    ids = [keys.get(f"tokenizer.ggml.{role}_token_id", -1) for role in ("bos", "eos", "unknown", "padding")]
    assert ids == [pieces.bos_id(), pieces.eos_id(), pieces.unk_id(), pieces.pad_id()]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"byte_fallback": False, "vocab_size": 120}, "BPE without byte fallback"),
        (UNIGRAM | {"byte_fallback": True, "vocab_size": 340}, "Unigram with byte fallback"),
    ],
)
def test_pieces_that_llama_cpp_would_split_otherwise(cli, bare, refused, out, settings, cause):
    with_pieces(bare, **settings)
    assert cause in refused(bare)
    assert cause in cli("quantize", bare, "-o", out, "--type", "Q8_0", "--pre-tokenizer", "default").stderr
    assert len(llama_ids(out, TEXT)) > 20


@pytest.mark.parametrize(
    "settings", [{}, UNIGRAM | NORMALIZING, {"user_defined_symbols": ["lazy", "[a|b]"], "add_dummy_prefix": False}]
)
def test_a_sentencepiece_model_that_transformers_saved_again(bare, built, out, settings):
    pieces = with_pieces(bare, **settings)
    transformers.TokenizersBackend.from_pretrained(bare, eos_token="</s>").save_pretrained(bare)
    (bare / "tokenizer.model").unlink()
    built(bare)
    for text in TEXT, " a lazy [a|b] fox ":
        assert [id for id in llama_ids(out, text) if id != pieces.bos_id()] == pieces.encode(text)


def test_what_llama_cpp_lacks_is_named(bare, refused):
    with_pieces(bare, treat_whitespace_as_suffix=True)
    assert "does not mark a space at the start" in refused(bare)
    with_pieces(bare, **NORMALIZING)
    assert "Unicode normalization, joining spaces" in refused(bare)


def test_unigram_in_tokenizer_json(bare, built, out):
    proto = sentencepiece_model_pb2.ModelProto.FromString(tiny.train_sentencepiece(**UNIGRAM | NORMALIZING))
    tokenizer = Tokenizer(models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], unk_id=0))
    tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.save(str(bare / "tokenizer.json"))
    built(bare)
    assert llama_ids(out, TEXT) == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("kind", ["WordPiece", "WordLevel", "vocab.txt"])
def test_other_kinds_are_read_and_only_gguf_refuses_them(bare, refused, kind):
    name = kind.replace("vocab.txt", "WordPiece")
    tokenizer = Tokenizer(getattr(models, name)(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = getattr(trainers, f"{name}Trainer")(special_tokens=["[UNK]", "[SEP]"], show_progress=False)
    tokenizer.train_from_iterator(tiny.CORPUS, trainer)
    tokenizer.model.save(str(bare)) if kind == "vocab.txt" else tokenizer.save(str(bare / "tokenizer.json"))
    tiny.edit_json(bare / "tokenizer_config.json", eos_token="[SEP]")
    found = read_tokenizer(checkpoint := open_checkpoint(bare))
    assert {text: id for id, text in found.tokens.items()} == tokenizer.get_vocab()
    assert special_tokens(checkpoint, found).ids["eos"] == 1
    assert f"its algorithm is {name}" in refused(bare)


@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "eos_token", "a taken id"])
def test_tokens_that_only_another_file_has(model, built, out, place):
    free = Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab_size()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<stop>"}
    if place == "added_tokens.json":
        tiny.edit_json(model / place, **{"<stop>": free})
    elif place != "eos_token":
        described = {"content": "<stop>", "special": True}
        settings["added_tokens_decoder"] = {free if place == "added_tokens_decoder" else 2: described}
    tiny.edit_json(model / "tokenizer_config.json", **settings, additional_special_tokens=["<more>"])
    built(model)
    expected, keys = transformers.AutoTokenizer.from_pretrained(model), metadata(out)
    assert keys["tokenizer.ggml.tokens"][: len(expected)] == expected.convert_ids_to_tokens(range(len(expected)))
    assert keys["tokenizer.ggml.eos_token_id"] == expected.eos_token_id == free
    assert llama_ids(out, "the<stop> fox<more>") == expected.encode("the<stop> fox<more>")


def test_a_token_that_comes_twice_or_has_no_row(model, built, out):
    append_tokens(model, "[PAD415]")
    tiny.edit_json(model / "tokenizer_config.json", additional_special_tokens=[f"<{n}>" for n in range(200)])
    built(model)
    assert llama_ids(out, "[PAD415]<0>") == [(first := tiny.token_ids(model, "[PAD415]")[0]), first + 1]
    tiny.edit_json(model / "tokenizer_config.json", additional_special_tokens=[])
    built(model)
    assert llama_ids(out, "[PAD415]") == [first]


def ranked_bytes(folder, rule):
    tiny.write_byte_level(folder, rule)
    vocab, byte_of = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"], bytes_to_unicode().items()
    table = {ord(letter): byte for byte, letter in byte_of}
    texts = sorted(vocab, key=vocab.get)[3:]
    return [base64.b64encode(text.translate(table).encode("latin-1")).decode() for text in texts]


def test_a_mistral_folder_with_only_tekken_json(bare, built, out):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    vocab = [{"rank": rank, "token_bytes": text} for rank, text in enumerate(ranked_bytes(bare, "tekken"))]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (bare / name).unlink()
    config = {"pattern": tiny.SPLIT_RULES["tekken"], "default_vocab_size": 380, "default_num_special_tokens": 24}
    specials = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])]
    tiny.edit_json(bare / "tekken.json", config=config, vocab=vocab, special_tokens=specials)
    expected, text = MistralConverter(str(bare / "tekken.json")).converted(), f"[INST]{TEXT}</s>"
    built(bare)
    assert metadata(out)["tokenizer.ggml.tokens"][:381] == [*map(expected.id_to_token, range(380)), "[PAD380]"]
    assert llama_ids(out, text) == [1, *expected.encode(text).ids]
    tiny.edit_json(bare / "tekken.json", remove=["special_tokens"])
    built(bare)
    assert llama_ids(out, text) == [1, *expected.encode(text).ids]


def test_a_tokenizer_model_in_tiktokens_format(model, built, out):
    lines = [f"{text} {rank}\n" for rank, text in enumerate(ranked_bytes(model, "llama-bpe"))]
    expected = [id - 3 for id in tiny.token_ids(model, TEXT)[1:]]
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_text("".join(lines))
    built(model)
    assert llama_ids(out, TEXT) == expected
    assert metadata(out)["tokenizer.ggml.eos_token_id"] == len(lines) + 1


@pytest.mark.parametrize(
    ("stops", "eos", "end_of_turn"),
    [
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], "<|eot_id|>", "<|eot_id|>"),
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], "<|end_of_text|>", "<|eot_id|>"),
        (["<|im_end|>", "<|endoftext|>"], "<|im_end|>", "<|im_end|>"),
        (["<a>", "<b>", "<c>", "<d>"], "<a>", "<c>"),
    ],
)
def test_every_stop_token_stops_and_the_right_one_ends_a_turn(model, built, out, stops, eos, end_of_turn):
    tiny.edit_json(model / "generation_config.json", eos_token_id=append_tokens(model, *stops))
    tiny.edit_json(model / "config.json", eos_token_id=None)
    tiny.edit_json(model / "tokenizer_config.json", eos_token=eos, chat_template=f"{{{{ messages }}}}{end_of_turn}")
    built(model)
    assert loaded(out) == ([end_of_turn], {*stops, "<|end|>"})


def test_stop_tokens_take_every_spare_key_and_none_is_lost(model, built, refused, out):
    ids = append_tokens(model, *(stops := ["<a>", "<b>", "<c>", "<d>", "<e>"]))
    tiny.edit_json(model / "generation_config.json", eos_token_id=ids)
    assert "no key left for the stop tokens <e>" in refused(model)
    tiny.edit_json(model / "generation_config.json", eos_token_id=ids[:3], stop_strings=["<d>"])
    built(model)
    assert loaded(out)[1] == {"<|end|>", *stops[:4]}


def test_llama_cpp_never_guesses_the_end_of_a_text(cli, model, built, out):
    (model / "generation_config.json").unlink()
    tiny.edit_json(model / "config.json", eos_token_id=None)
    tiny.edit_json(model / "tokenizer_config.json", eos_token=None)
    built(model)
    assert loaded(out)[1] == {"<|end|>", f"[PAD{tiny.VOCABULARY - 1}]"}
    spare = range(Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab_size(), tiny.VOCABULARY)
    append_tokens(model, *(f"<{id}>" for id in spare))
    assert "no file names a token" in cli("quantize", model, "--type", "Q8_0", "-o", out, status=2).stderr
    built(model, "--type", "Q8_0", "--metadata", "tokenizer.ggml.eos_token_id=int:2")
    assert loaded(out)[1] == {"<|end|>", "<|user|>"}


def test_two_tokens_before_a_text(model, built, refused, out):
    tokenizer, specials = Tokenizer.from_file(str(model / "tokenizer.json")), [("<|begin|>", 0), ("<|user|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<|begin|> <|user|> $A", special_tokens=specials)
    tokenizer.save(str(model / "tokenizer.json"))
    assert "add_bos_token=false" in refused(model)
    built(model, "--type", "Q8_0", "--metadata", "tokenizer.ggml.add_bos_token=false")
    assert llama_ids(out, f"<|begin|><|user|>{TEXT}") == tokenizer.encode(TEXT).ids


def test_an_id_that_transformers_would_not_keep(model, built, refused, out):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {410: {"content": "<far>"}}}
    tiny.edit_json(model / "tokenizer_config.json", **settings)
    assert "<far> the id 410" in refused(model)
    (expected := transformers.AutoTokenizer.from_pretrained(model)).save_pretrained(model)
    built(model)
    assert llama_ids(out, "the<far>") == expected.encode("the<far>")


@pytest.mark.parametrize(("name", "strips"), [("mine", True), ("Phi-3-mini", True), ("Phi-3-like", False)])
def test_space_after_a_special_token_does_not_depend_on_the_models_name(model, built, out, name, strips):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|endoftext|>"])
    tokenizer.add_special_tokens([AddedToken(f"<|{role}|>", rstrip=strips) for role in "abcd"])
    tokenizer.save(str(model / "tokenizer.json"))
    built(model.rename(model.with_name(name)))
    assert llama_ids(out, "<|a|>\n the fox") == tokenizer.encode("<|a|>\n the fox").ids


@pytest.mark.parametrize("place", ["add_eos_token", "post_processor"])
def test_a_tokenizer_saved_for_training_generates(cli, model, out, place):
    expected, tokenizer = tiny.token_ids(model, TEXT), Tokenizer.from_file(str(model / "tokenizer.json"))
    if place == "post_processor":
        tokenizer.post_processor = processors.TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 1)])
    else:
        tiny.edit_json(model / "tokenizer_config.json", add_eos_token=True)
    tokenizer.enable_padding(length=200)
    tokenizer.enable_truncation(8)
    tokenizer.save(str(model / "tokenizer.json"))
    assert "as for training" in cli("quantize", model, "-o", out, "--type", "Q8_0").stderr
    assert llama_ids(out, TEXT) == expected
    written = call("llama-completion", "-m", out, "-p", "The fox", "-n", 4, "-t", 1, "--ignore-eos", "-no-cnv")
    assert len(written.strip()) > len("The fox")
