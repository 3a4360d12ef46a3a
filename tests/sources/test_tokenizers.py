import json

import pytest
import tiny
from outside import metadata


def tokenizer_of(model):
    return json.loads((model / "tokenizer.json").read_text())


def test_spare_rows_are_padded(model, built, out):
    built(model)
    keys = metadata(out)
    assert len(keys["tokenizer.ggml.tokens"]) == 416 and keys["tokenizer.ggml.tokens"][-1] == "[PAD415]"
    assert [keys["tokenizer.ggml.token_type"][id] for id in (0, 3, 415)] == [3, 1, 5]
    assert keys["tokenizer.chat_template"] == tiny.TEMPLATE


def test_more_tokens_than_rows(model, refused):
    added = [*tokenizer_of(model)["added_tokens"], {"id": 419, "content": "<new>"}]
    tiny.edit_json(model / "tokenizer.json", added_tokens=added)
    assert "420 tokens, but the embedding has only 416 rows" in refused(model)


def test_merges_as_strings_or_pairs_or_in_their_own_file(model, built):
    expected, bpe = built(model), tokenizer_of(model)["model"]
    merges = [" ".join(pair) for pair in bpe["merges"]]
    tiny.edit_json(model / "tokenizer.json", model=bpe | {"merges": merges})
    assert built(model) == expected

    added = {token.pop("id"): token for token in tokenizer_of(model)["added_tokens"]}
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (model / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8-sig", newline="\r\n")
    tiny.edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", added_tokens_decoder=added)
    assert built(model) == expected


def test_several_stop_tokens_and_a_negative_pad(model, built, out):
    tiny.edit_json(model / "config.json", eos_token_id=[2, 1], pad_token_id=-1)
    expected, keys = built(model), metadata(out)
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eom_token_id"]) == (1, 2)
    assert "tokenizer.ggml.padding_token_id" not in keys
    tiny.edit_json(model / "config.json", eos_token_id=1, pad_token_id=None)
    tiny.edit_json(model / "generation_config.json", eos_token_id=[1, 2])
    tiny.edit_json(model / "tokenizer_config.json", eos_token={"content": "<|end|>", "lstrip": False})
    assert built(model) == expected


def test_an_unknown_split_rule_needs_the_flag(model, refused, built, out):
    steps = [{"type": "Punctuation"}, *tokenizer_of(model)["pre_tokenizer"]["pretokenizers"]]
    tiny.edit_json(model / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    error = refused(model)
    assert "Punctuation" in error and "--pre-tokenizer" in error
    built(model, "--bits", 5, "--pre-tokenizer", "falcon")
    assert metadata(out)["tokenizer.ggml.pre"] == "falcon"


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "list"])
def test_the_chat_template_is_found_anywhere(model, built, place):
    expected = built(model)
    named = [{"name": "default", "template": tiny.TEMPLATE}]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=named if place == "list" else None)
    if place.endswith("jinja"):
        (model / place).write_text(tiny.TEMPLATE, "utf-8-sig", newline="\r\n")
    if place.endswith("json"):
        tiny.edit_json(model / place, chat_template=tiny.TEMPLATE)
    assert built(model) == expected


def test_a_tokenizer_that_is_missing_or_damaged(model, refused):
    (model / "tokenizer.json").write_text('{"model": ')
    assert "tokenizer.json: not valid JSON" in refused(model)
    (model / "tokenizer.json").unlink()
    assert "no tokenizer" in refused(model)
    (model / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refused(model)
    (model / "tokenizer.model").write_bytes(b"\n\x80\x80")
    assert "not a SentencePiece model" in refused(model)


def test_damaged_side_files_lose_no_template(model, original, refused, built, out):
    (model / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refused(model)
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.jinja").symlink_to("gone")
    assert "a link to a file that is gone" in refused(model)
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.jinja").touch()
    assert built(model) == built(original)
