"""OpenAI's client against a served container, and its greedy text against `generate`."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from logging.handlers import BufferingHandler
from urllib.parse import urlsplit

import openai
import pytest
import torch
import transformers
from tiny import PROBES, edit_json, write_model, write_sentencepiece
from waiting import HANG_SECONDS, wait_until

import tensorroll_cli
from tensorroll_cli import load_model, load_tokenizer
from tensorroll_cli.api.serve import serve
from tensorroll_cli.calibration import chat_template
from tensorroll_cli.inference.serving import jobs
from tensorroll_cli.inference.serving.access import KEY_VARIABLE
from tensorroll_cli.inference.serving.bodies import CompletionBody
from tensorroll_cli.inference.serving.routes import MOST_BODY_BYTES
from tensorroll_cli.inference.serving.sampling import penalties
from tensorroll_cli.inference.serving.text import Decoder, StopFilter

# The client calls its completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

NAME, KEY = "tiny.safetensors", "key-of-the-tests"
CHAT = [{"role": "user", "content": "The quick caf\u00e9"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "{% if m.content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def quantized(source):
    container = source.with_name(NAME)
    tensorroll_cli.quantize(source, container, tensorroll_cli.Budget(type="TCQ4"))
    return container


def client_of(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=HANG_SECONDS, http_client=direct)


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("served") / "source", tokenizer="llama-bpe")
    edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    return quantized(source)


@pytest.fixture(scope="module")
def server(container):
    with serve(container, "127.0.0.1", 0, KEY) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with client_of(server.url) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(container):
    return load_tokenizer(container)


@pytest.fixture(scope="module")
def generated(container):
    model = load_model(container)

    def tokens_after(prompt, count):
        return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()

    return tokens_after


def chat(client, **settings):
    return client.chat.completions.create(**{"model": NAME, "messages": CHAT, "max_tokens": 12} | settings)


def said(client, **settings):
    return chat(client, **settings).choices[0].message.content


def connection_to(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=HANG_SECONDS)


def send(connection, body, path="/v1/chat/completions", method="POST", **headers):
    usual = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), usual | headers)


def refusal(server, body, **request):
    with closing(connection_to(server)) as connection:
        send(connection, body, **request)
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


@contextmanager
def paused(server):
    """Holds the model at the end of its first pass. Gives the list of passes, which grows."""
    passes, resumed = [], threading.Event()

    def hold(*unused):
        passes.append(None)
        resumed.wait(HANG_SECONDS)

    with server.writer._model.register_forward_hook(hold):
        try:
            yield passes, resumed
        finally:
            resumed.set()


def test_the_model_list(client):
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).id == NAME


def test_the_model_answers_to_any_name(client):
    assert chat(client, model="gpt-4o").model == client.models.retrieve("owner/another").id == NAME


def test_a_chat_is_what_generate_writes_streamed_or_not(client, tokenizer, generated):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    wanted = tokenizer.decode(generated(prompt, 40), skip_special_tokens=True)
    settings = {"max_tokens": None, "max_completion_tokens": 40, "temperature": 0}
    whole = chat(client, **settings)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 40)
    *chunks, last = chat(client, **settings, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_a_completion_is_what_generate_writes_streamed_or_not(client, tokenizer, generated):
    tokens = tokenizer.encode("The lazy")
    wanted = tokenizer.decode(generated(tokens, 16), skip_special_tokens=True)
    for prompt in ("The lazy", ["The lazy"], tokens):
        assert client.completions.create(model=NAME, prompt=prompt).choices[0].text == wanted
    chunks = client.completions.create(model=NAME, prompt=tokens, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted


def test_each_prompt_of_a_list_has_a_choice(client):
    prompts = ["The lazy", "A quick brown"]
    singles = [client.completions.create(model=NAME, prompt=prompt) for prompt in prompts]
    wanted = [single.choices[0].text for single in singles]
    batch = client.completions.create(model=NAME, prompt=prompts)
    assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(wanted))
    assert batch.usage.total_tokens == sum(single.usage.total_tokens for single in singles)
    streamed = ["", ""]
    for chunk in client.completions.create(model=NAME, prompt=prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


def test_a_stop_string_may_span_chunks(client):
    pieces = [chunk.choices[0].delta.content for chunk in chat(client, stream=True)][1:-1]
    text, stop = "".join(pieces), pieces[2][-1] + pieces[3] + pieces[4][0]
    whole = chat(client, stop=stop)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert whole.usage.completion_tokens < 12
    chunks = chat(client, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text[: text.index(stop)]
    assert said(client, stop=f"{text[-2:]} and more") == text


def test_a_false_start_of_a_stop_string_is_given_back():
    stop_filter = StopFilter(["aab", "zz"])
    assert [stop_filter.add(piece) for piece in ("xa", "a", "a", "c", "za", "ab!", "y")] == [
        *("x", "", "a", "aac", "z", "", "")
    ]
    assert stop_filter.stopped


def test_characters_of_several_tokens_come_whole(tokenizer, tmp_path):
    write_sentencepiece(tmp_path, as_json=True)
    for kind in (tokenizer, transformers.LlamaTokenizer.from_pretrained(tmp_path)):
        context = kind.encode("The \u732b", add_special_tokens=False)
        for text in (*PROBES, "\u732b\u306f \U0001f408 fox"):
            tokens = kind.encode(f"The \u732b {text}", add_special_tokens=False)[len(context) :]
            decoder = Decoder(kind, context)
            assert "".join(map(decoder.add, tokens)) == f" {text}"


def test_sampling(client):
    first = said(client, temperature=1.5, seed=1)
    assert first == said(client, temperature=1.5, seed=1) != said(client, temperature=1.5, seed=2)
    assert said(client, temperature=2) != said(client, temperature=2)
    assert said(client, temperature=1.5, top_p=0) == said(client, temperature=1e-40) == said(client) != first


def test_the_fields_of_llama_server(client):
    greedy = said(client)
    assert said(client, temperature=2, extra_body={"top_k": 1, "cache_prompt": True}) == greedy
    assert said(client, temperature=2, extra_body={"top_k": -1, "min_p": 1}) == greedy
    assert said(client, temperature=2, seed=-1) != said(client, temperature=2, seed=-1)
    assert said(client, extra_body={"repeat_penalty": 0.1}) != greedy
    assert chat(client, max_tokens=-1, extra_body={"n_predict": 3}).usage.completion_tokens == 3


def test_penalties_count_the_tokens_of_the_reply(client):
    body = CompletionBody.parse(b'{"prompt": "a", "frequency_penalty": 0.5, "presence_penalty": 2}')
    processor = penalties(body, prompt_length=1)["logits_processor"]
    assert processor(torch.tensor([[0, 1, 1, 2]]), torch.zeros(1, 4)).tolist() == [[0, -3, -2.5, 0]]
    assert said(client, frequency_penalty=-2) != said(client)


def test_an_empty_reply_may_come_back_as_null(client):
    chats = [[*CHAT, {"role": "assistant", "content": content, "refusal": None}, *CHAT] for content in (None, "")]
    assert said(client, messages=chats[0]) == said(client, messages=chats[1])


def test_the_generation_config_counts(container, tokenizer, generated, tmp_path):
    prompt = tokenizer.encode("The lazy")
    tokens = generated(prompt, 4)
    source = shutil.copytree(container.with_name("source"), tmp_path / "source")
    settings = {"eos_token_id": [1, tokens[3]], "max_new_tokens": 2, "do_sample": True, "top_k": 1, "num_beams": 2}
    edit_json(source / "generation_config.json", **settings)
    edit_json(source / "tokenizer_config.json", remove=["chat_template"])
    edit_json(source / "preprocessor_config.json", processor_class="Gemma3Processor")  # Text has no need of it.
    with serve(quantized(source), "127.0.0.1", 0) as server, client_of(server.url) as client:
        assert client.completions.create(model=NAME, prompt=prompt).usage.completion_tokens == 2
        choice = client.completions.create(model=NAME, prompt=prompt, max_tokens=9, temperature=2).choices[0]
        assert (choice.text, choice.finish_reason) == (tokenizer.decode(tokens[: tokens.index(tokens[3])]), "stop")
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            chat(client)


def test_fields_that_ask_for_nothing_are_accepted(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    idle = {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "tools": [], "stop": None, "user": "someone"}
    assert said(client, messages=parts, **idle, metadata={"run": "first"}) == said(client)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 9999, 400, "not JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
        pytest.param(b" " * (MOST_BODY_BYTES + 1), 413, "past the limit", id="large"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"messages": [{"role": "user", "content": "refuse"}]}, 400, "not that"),
        ({"messages": [{"role": "user", "content": "\u732b" * 200}], "stream": True}, 400, "context of 256"),
        ({"messages": CHAT, "max_tokens": 256}, 400, "context of 256"),
        ({"messages": CHAT, "max_tokens": 0}, 400, "max_tokens"),
        ({"messages": CHAT, "temperature": float("nan")}, 400, "temperature"),
        ({"messages": CHAT, "stop": ""}, 400, "stop"),
        ({"messages": CHAT, "n": 2}, 400, "n: this server does not support"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, 400, "tools: this server does not support"),
        ({"prompt": "a", "logprobs": 0}, 400, "logprobs: this server does not support"),
        ({"prompt": ["a", 1]}, 400, "must be a string"),
        ({"prompt": ["a"] * 33}, 400, "at most 32"),
        ({"prompt": ["a", []], "stream": True}, 400, "no tokens"),
        ({"prompt": []}, 400, "no tokens"),
        ({"prompt": [5, 10**30]}, 400, "token that the model lacks"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_harms_no_other(server, client, body, status, words):
    is_completion = isinstance(body, dict) and "prompt" in body
    answered, message = refusal(server, body, path="/v1/completions" if is_completion else "/v1/chat/completions")
    assert answered == status and words in message
    assert chat(client, max_tokens=1).usage.completion_tokens == 1


def test_a_template_that_never_ends_harms_no_other_chat(client, monkeypatch):
    wanted = said(client)
    with monkeypatch.context() as patch, pytest.raises(openai.BadRequestError, match="seconds of processor time"):
        patch.setattr(chat_template.SECONDS, "most", 0.1)
        chat(client, messages=[{"role": "user", "content": "loop"}])
    assert said(client) == wanted


def test_a_failure_of_the_model_harms_no_other_request(server, client):
    with server.writer._model.register_forward_hook(lambda *unused: 1 / 0):
        with pytest.raises(openai.InternalServerError, match="the model failed"):
            chat(client)
        with pytest.raises(openai.APIError, match="the model failed"):
            list(chat(client, stream=True))
    assert said(client)


def test_strangers_and_web_pages_are_refused(server):
    body = {"messages": CHAT}
    with client_of(server.url, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    assert refusal(server, body, Authorization="")[0] == 401
    for name in ("example.com", "localhost.example.com:80", "127.0.0.1.example.com"):
        assert refusal(server, body, Host=name)[0] == 403
    for name in ("localhost:1", "[::1]:1"):
        assert refusal(server, {}, Host=name)[0] == 400
    assert refusal(server, body, **{"Content-Type": "text/plain"})[0] == 415
    assert refusal(server, body, method="OPTIONS")[0] == 405
    assert refusal(server, body, path="/v1/embeddings")[0] == 404


def test_requests_queue_up_to_a_bound(server, client, monkeypatch):
    wanted = [said(client, temperature=1, seed=seed) for seed in range(3)]
    monkeypatch.setattr(jobs, "MOST_JOBS", 3)
    with ThreadPoolExecutor(3) as pool, paused(server) as (_, resumed):
        replies = [pool.submit(said, client, temperature=1, seed=seed) for seed in range(3)]
        wait_until(lambda: len(server.jobs) == 3)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            chat(client)
        assert client.models.list().data
        resumed.set()
        assert [reply.result() for reply in replies] == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_stop_their_generation(server, client, stream):
    with paused(server) as (passes, resumed):
        with closing(connection_to(server)) as writing, closing(connection_to(server)) as waiting:
            for connection in (writing, waiting):
                send(connection, {"messages": CHAT, "max_tokens": 40, "stream": stream})
            wait_until(lambda: passes and len(server.jobs) == 2)
        wait_until(lambda: not len(server.jobs))
        resumed.set()
        chat(client, max_tokens=1)
    assert len(passes) == 2


def test_what_cannot_be_served_is_refused_at_the_start(cli, container, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    # The container is absent, so nothing could be served there even if the guard failed.
    assert "needs an API key" in cli("serve", "absent", "--host", "0.0.0.0", "--port", 0, status=2).stderr
    assert "secret" not in cli("serve", container, "--port", 0, "--api-key", "a secret", status=2).output
    assert "--api-key" in cli("serve", container, "--port", 0, "--api-key", "", status=2).stderr
    assert "65535" in cli("serve", container, "--port", 65536, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", container, "--port", taken.getsockname()[1], status=2).stderr
    monkeypatch.setattr("tensorroll_cli.runtime.extras.find_spec", lambda name: None if name == "fastapi" else name)
    assert "pip install '.[serve]'" in cli("serve", container, "--port", 0, status=3).stderr


def test_only_a_causal_language_model_is_served(cli, container, tmp_path, monkeypatch):
    source = shutil.copytree(container.with_name("source"), tmp_path / "source")
    config = transformers.BertConfig(vocab_size=416, hidden_size=64, num_hidden_layers=1, num_attention_heads=4)
    config.intermediate_size = config.max_position_embeddings = 64
    transformers.BertForPreTraining(config).save_pretrained(source)
    edit_json(source / "config.json", architectures=["BertForMaskedLM"])  # transformers would list the spare weights.
    masked = quantized(source)
    advice = BufferingHandler(capacity=100)
    monkeypatch.setattr(transformers.logging.get_logger(), "handlers", [advice])
    assert "only a causal language model" in cli("serve", masked, "--port", 0, status=2).stderr
    assert not advice.buffer


def test_the_command_takes_its_key_from_the_environment_and_ends_on_ctrl_c(container, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    command = [sys.executable, "-m", "tensorroll_cli", "serve", container, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if line == "}\n":
                    break
            url = json.loads("".join(lines))["url"]
            assert url.startswith("http://127.0.0.1:")
            with client_of(url, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
                chat(stranger)
            with client_of(url) as client, chat(client, max_tokens=None, stream=True) as chunks:
                next(chunks)
                process.send_signal(signal.SIGINT)
                assert process.wait(HANG_SECONDS) == 130
            assert process.communicate() == ("", "error: interrupted; the server has stopped\n")
        finally:
            process.kill()
