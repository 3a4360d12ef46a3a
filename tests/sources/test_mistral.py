"""Mistral's own files. llama-server writes the prompts; the expected ones are as Mistral's library writes them."""

import base64
import json
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import tiny
from outside import llama_ids, metadata, tool
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from waiting import HANG_SECONDS

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration.text import Text

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
SPECIALS += ["[/TOOL_RESULTS]", "[TOOL_CALLS]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds", "parameters": {"type": "object"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": '{"what": "fox"}'}}
MESSAGES = [
    {"role": "system", "content": "Be quick"},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "The fox"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "gone"},
]
_TOOLS, _SYSTEM = f"[AVAILABLE_TOOLS]{json.dumps([TOOL])}[/AVAILABLE_TOOLS]", "[SYSTEM_PROMPT]Be quick[/SYSTEM_PROMPT]"
_OPENING = "[INST]Hello[/INST]Yes?</s>"
_LISTED_CALL = '[TOOL_CALLS][{"name": "find", "arguments": {"what": "fox"}, "id": "abcdefghi"}]</s>'
_RESULT = "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]gone[/TOOL_RESULTS]"
PROMPTS = {
    "v3": f"{_OPENING}{_TOOLS}[INST]Be quick\n\nThe fox[/INST]{_LISTED_CALL}"
    '[TOOL_RESULTS]{"content": "gone", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    "v7": f"{_SYSTEM}{_OPENING}{_TOOLS}[INST]The fox[/INST]{_LISTED_CALL}{_RESULT}",
    "v11": f"{_SYSTEM}{_OPENING}{_TOOLS}[INST]The fox[/INST]"
    f'[TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]{{"what": "fox"}}</s>{_RESULT}',
    "v13": f"{_SYSTEM}{_TOOLS}{_OPENING}[INST]The fox[/INST]"
    '[TOOL_CALLS]find[ARGS]{"what": "fox"}</s>[TOOL_RESULTS]gone[/TOOL_RESULTS]',
}


def write_tekken(folder, version):
    """From the folder's tokenizer.json."""
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    table = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
    tokens = [text.translate(table).encode("latin-1") for text in sorted(vocab, key=vocab.get)[3:]]
    tokens = [bytes([byte]) for byte in range(256)] + [token for token in tokens if len(token) > 1]
    specials = SPECIALS + (["[ARGS]", "[CALL_ID]"] if version in ("v11", "v13") else [])
    config = {"pattern": tiny.SPLIT_RULES["tekken"], "version": version, "default_num_special_tokens": 16}
    tiny.edit_json(
        folder / "tekken.json",
        config=config | {"default_vocab_size": 380},
        vocab=[{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        special_tokens=[{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(specials)],
    )


def with_only_tekken(folder, version):
    write_tekken(folder, version)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    tiny.edit_json(folder / "config.json", bos_token_id=1, eos_token_id=2)
    return folder


@contextmanager
def served(path):
    """Gives a function that posts to llama-server, which listens on a free port of the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [tool("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--no-warmup"]

    def post(route, body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request, timeout=HANG_SECONDS) as answer:
            return json.load(answer)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + HANG_SECONDS
            while not _answers(post):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


def _answers(post):
    try:
        return bool(post("tokenize", {"content": "a"}))
    except OSError:
        return False


@pytest.mark.parametrize("version", PROMPTS)
def test_tekken_json_alone_gives_a_template(model, built, out, tmp_path, version):
    built(with_only_tekken(model, version))
    chat = {"messages": MESSAGES, "tools": [TOOL]}
    with served(out) as post:
        assert post("apply-template", chat)["prompt"] == PROMPTS[version]
        answer = post("v1/chat/completions", {"messages": MESSAGES[:2], "max_tokens": 1, "logit_bias": {"a": 100}})
        assert answer["choices"][0]["message"]["content"] == "a"
    (path := tmp_path / "chat.jsonl").write_text(json.dumps(chat))
    words = Text(open_model(model), tiny.VOCABULARY)
    assert words.start + words.of_file(path, 64, 1, False) == llama_ids(out, PROMPTS[version])


def test_an_unknown_version_asks_for_a_template(model, built, refused, out):
    assert "put a chat_template.jinja" in refused(with_only_tekken(model, "v99"))
    built(model, "--type", "Q8_0", "--metadata", f"tokenizer.chat_template={tiny.TEMPLATE}")
    assert metadata(out)["tokenizer.chat_template"] == tiny.TEMPLATE
    (model / "chat_template.jinja").write_text("{{ messages }}")
    built(model)
    assert metadata(out)["tokenizer.chat_template"] == "{{ messages }}"


def test_forty_layers_with_tekkens_rule_need_a_template_too(tmp_path, refused):
    model = tiny.write_model(tmp_path / "deep", tokenizer="tekken", num_hidden_layers=40)
    tiny.edit_json(model / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in refused(model, "--type", "Q8_0")


def test_tekkens_rule_overrides_that_of_tokenizer_json(model, built, out):
    tiny.write_byte_level(model, "llama-bpe")
    write_tekken(model, "v7")
    text, right = "".join(tiny.PROBES), Tokenizer.from_file(str(model / "tokenizer.json"))
    split = pre_tokenizers.Split(Regex(tiny.SPLIT_RULES["tekken"]), "isolated")
    right.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    built(model)
    assert llama_ids(out, text) == right.encode(text).ids != tiny.token_ids(model, text)
    assert Text(open_model(model), tiny.VOCABULARY).encode(text) == right.encode(text).ids[1:]
    assert metadata(out)["tokenizer.chat_template"] == tiny.TEMPLATE
