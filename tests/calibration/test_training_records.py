"""Training data as people keep it. transformers, given the same chat in its own spelling, is the judge."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pytest
import tiny
import transformers
from pyarrow import parquet

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import chat_template, corpus
from tensorroll_cli.calibration.text import Text
from tensorroll_cli.calibration.text_files import text_files, unpacked_size
from tensorroll_cli.runtime.errors import InputError
from tensorroll_cli.runtime.memory import Memory, resident

TEMPLATE = """{% for tool in tools or [] %}
  {{ tool.function | tojson }}
{% endfor %}
{% for message in messages %}
  {% if not message.role %}{% continue %}{% endif %}
[{{ message.role }}] {% generation %}{{ message.content + "." }}{% endgeneration %}
  {% for call in message.tool_calls %}
{{ call.function.name }}({% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %})
  {% endfor %}
{{ eos_token }}
{% endfor %}"""


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value):
    return {"from": speaker, "value": value}


SYSTEM, USER, REPLY = said("system", "Be quick"), said("user", "the fox\n\nCaf\u00e9"), said("assistant", "it's gone")
ASKED, ANSWERED = USER["content"], REPLY["content"]
FUNCTION = {"name": "find", "description": "<a> \u4f60", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL, LOGGED_CALL = {"name": "find", "arguments": {"what": "fox"}}, {"name": "find", "arguments": '{"what": "fox"}'}
CALLING = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
LOGGED = said("assistant", None, tool_calls=[{"id": "call_0123456789", "type": "function", "function": LOGGED_CALL}])
RESULT = said("tool", "no fox", tool_call_id="call_0123456789")
COMPLETION = {"object": "chat.completion", "choices": [{"index": 0, "message": REPLY}]}
SHAPES = {
    "plain": (
        {"messages": [USER, REPLY]},
        {"conversations": [shared("human", ASKED), shared("gpt", ANSWERED)]},
        {"conversation": [{"human": ASKED, "assistant": ANSWERED}]},
        {"instruction": "the fox", "input": "Caf\u00e9", "output": ANSWERED},
        {"instruction": ASKED, "input": "", "output": ANSWERED, "text": None},
        {"Instruction": "the fox", "Context": "Caf\u00e9", "Response": ANSWERED},
        {"prompt": ASKED, "completion": ANSWERED},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": ASKED, "chosen": [USER, REPLY], "rejected": [USER, said("assistant", "no")]},
        {"question": ASKED, "answer": ANSWERED},
        {"request": {"model": "m", "messages": [USER]}, "response": COMPLETION},
        {"request": json.dumps({"messages": [USER]}), "response": json.dumps(COMPLETION)},
        {"body": {"messages": [USER]}, "response": {"status_code": 200, "body": COMPLETION}},
        {"messages": [USER], "response": REPLY},
        [USER, REPLY],
        {"conversations": [shared("human", ASKED)], "chosen": shared("gpt", ANSWERED)},
        {"input": {"messages": [USER]}, "preferred_output": [REPLY]},
        {"problem": ASKED, "generated_solution": ANSWERED},
        {"question": "the fox", "choices": ["Caf\u00e9"], "answer": ANSWERED},
        {"messages": [USER, REPLY], "tools": "null"},
    ),
    "system": (
        {"messages": [SYSTEM, USER, REPLY]},
        {"system": "Be quick", "conversations": [shared("human", ASKED), shared("gpt", ANSWERED)]},
        {"system": "Be quick", "instruction": ASKED, "output": ANSWERED},
        {"messages": [said("developer", "Be quick"), USER, REPLY]},
    ),
    "history": (
        {"messages": [USER, REPLY, USER, REPLY]},
        {"instruction": ASKED, "output": ANSWERED, "history": [[ASKED, ANSWERED]]},
    ),
    "tools": (
        {"messages": [USER, CALLING, RESULT, REPLY], "tools": TOOLS},
        {"messages": [USER, LOGGED, RESULT, REPLY], "tools": json.dumps(TOOLS)},
        {"request": {"messages": [USER, LOGGED, RESULT], "tools": TOOLS}, "response": COMPLETION},
        {
            "messages": [USER, said("assistant", None, function_call=LOGGED_CALL), said("function", "no fox"), REPLY],
            "functions": [FUNCTION],
        },
        {
            "conversations": [
                shared("human", ASKED),
                shared("function_call", json.dumps(CALL)),
                shared("observation", "no fox"),
                shared("gpt", ANSWERED),
            ],
            "tools": json.dumps([FUNCTION]),
        },
        {
            "messages": [
                USER,
                said("assistant", [{"type": "tool_use", "id": "a", "name": "find", "input": {"what": "fox"}}]),
                said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "no fox"}]),
                REPLY,
            ],
            "tools": [{"name": "find", "description": "<a> \u4f60", "input_schema": {"type": "object"}}],
        },
        {
            "request": {
                "input": [
                    USER,
                    {"type": "function_call", "call_id": "a", **LOGGED_CALL},
                    {"type": "function_call_output", "call_id": "a", "output": "no fox"},
                ],
                "tools": [{"type": "function", **FUNCTION}],
            },
            "response": {"output": [said("assistant", [{"type": "output_text", "text": ANSWERED}], type="message")]},
        },
    ),
}


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.fixture
def read(model, tmp_path):
    """Gives the tokens that calibration takes from a file, or from rows."""

    def tokens(given, template=TEMPLATE, memory=None):
        (model / "chat_template.jinja").write_text(template)
        if isinstance(given, list):
            (tmp_path / "rows.jsonl").write_text(lines(given))
            given = tmp_path / "rows.jsonl"
        return Text(open_model(model), tiny.VOCABULARY, memory).of_file(given, 64, 64, True)

    return tokens


def judged(model, row):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)


@pytest.mark.parametrize("kind", SHAPES)
def test_every_shape_of_a_chat_gives_the_tokens_that_transformers_gives(read, model, caplog, kind):
    rows = SHAPES[kind]
    tokens, expected = read(list(rows)), judged(model, rows[0])
    for number, row in enumerate(rows):
        assert tokens[number * len(expected) : (number + 1) * len(expected)] == expected, row
    assert len(tokens) == len(rows) * len(expected) and not caplog.text


def test_every_way_to_keep_the_rows_gives_the_same(read, tmp_path):
    rows = [{"id": number, "instruction": f"fox {number} " * 20, "output": ANSWERED} for number in range(200)]
    expected, data = read(rows), lines(rows).encode()
    files = {
        "array.json": json.dumps(rows).encode(),
        "indented.JSON": json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "lines.json": data,
        "wrapped.json": json.dumps({"version": 1, "data": rows, "more": {"a": [1]}}).encode(),
        "server.log": data,
        "a.jsonl.gz": gzip.compress(data),
        "a.json.gz": gzip.compress(json.dumps(rows).encode()),
        "a.jsonl.bz2": bz2.compress(data),
        "a.jsonl.xz": lzma.compress(data),
        "a.jsonl.zst": pyarrow.compress(data, "zstd", asbytes=True),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name) == expected, name
    assert unpacked_size([tmp_path / "a.jsonl.gz"], 10**9) == len(data)

    (folder := tmp_path / "set").joinpath("data/.cache").mkdir(parents=True)
    (folder / "data/0.jsonl.gz").write_bytes(gzip.compress(lines(rows[:50]).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(rows[50:120]), folder / "data/1.parquet")
    table = pyarrow.Table.from_pylist(rows[120:])
    with pyarrow.ipc.new_stream(folder / "data/2.arrow", table.schema) as writer:
        writer.write(table)
    for name in ("README.md", "dataset_info.json", "data/.cache/x.jsonl", "logo.png"):
        (folder / name).write_text("no record")
    assert read(folder) == expected and corpus.reading_footprint(folder).bytes > table.nbytes
    assert [path.name for path in text_files([folder])] == ["0.jsonl.gz", "1.parquet", "2.arrow"]


def test_calibrate_and_eval_take_a_folder(cli, original, tmp_path, out):
    (tmp_path / "set").mkdir()
    assert "holds no text" in cli("calibrate", original, "--text", "set", "-o", "s", status=2).stderr
    (tmp_path / "set/a.json").write_text(json.dumps([{"prompt": "the cat " * 9, "completion": "def main"}] * 2))
    assert "is the input" in cli("calibrate", original, "--text", "set", "-o", "set/a.json", status=2).stderr
    assert cli.json("calibrate", original, "--text", "set", "--tokens", 32, "-o", "s")["text"] == "set"
    cli("quantize", original, "--type", "Q8_0", "-o", out)
    assert cli.json("eval", out, "--against", original, "--text", "set")["tokens"] > 8


def test_a_prompt_stays_text_without_a_template_or_if_it_is_formatted(read, model):
    assert read([{"prompt": "<|user|>the", "completion": " fox"}]) == [*tiny.token_ids(model, "<|user|>the fox"), 1]
    assert read([{"instruction": None, "output": "fox"}]) == [*tiny.token_ids(model, "fox"), 1]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=None)
    assert read([{"prompt": "the", "completion": " fox"}], "") == [*tiny.token_ids(model, "the fox"), 1]
    assert read([{"instruction": "the", "output": "fox"}], "") == [*tiny.token_ids(model, "the\n\nfox"), 1]


@pytest.mark.parametrize(
    "data",
    [
        [{"name": "Bob", "role": "admin"}],
        [{"from": "Paris", "text": "a ticket"}],
        [{"message": "no fox", "code": 1}],
        {"question": "which", "choices": ["a", "b"]},
        None,
    ],
)
def test_json_that_is_asked_or_answered_stays_text(read, model, data):
    text = json.dumps(data)
    chat = {"messages": [said("user", text), said("assistant", text)]}
    assert read([{"prompt": text, "completion": text}]) == judged(model, chat)


def test_a_text_serves_where_the_chat_beside_it_cannot(read, model):
    expected = [*tiny.token_ids(model, "A: the fox"), 1]
    assert read([{"text": "A: the fox", "conversation": 7}]) == read([{"chat": "A: the fox"}]) == expected
    tiny.edit_json(model / "tokenizer_config.json", chat_template=None)
    assert read([{"text": "A: the fox", "conversations": [shared("human", "the fox")]}], "") == expected


def test_a_reply_may_have_no_content(read, model):
    chat = {"messages": [USER, said("assistant", "")]}
    assert read([{"messages": [USER, {"role": "assistant", "reasoning_content": "hm"}]}]) == judged(model, chat)


@pytest.mark.parametrize(
    ("given", "asked"),
    [([REPLY, USER], ASKED), ([USER, USER], f"{ASKED}\n\n{ASKED}"), ([SYSTEM, USER], f"Be quick\n\n{ASKED}")],
)
def test_a_template_that_demands_turns_gets_them(read, model, given, asked):
    strict = "{% for m in messages %}{{ '' if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }}"
    tokens = read([{"messages": [*given, REPLY]}], strict + "{% endfor %}" + TEMPLATE)
    assert tokens == judged(model, {"messages": [said("user", asked), REPLY]})


def test_tools_that_the_template_ignores_are_reported_once(read, caplog):
    read([SHAPES["tools"][0]] * 3, tiny.TEMPLATE)
    assert len(caplog.records) == 1 and "line 1" in caplog.text and "ignores tools and tool calls" in caplog.text


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("{{ 'with ' + call.function.arguments }}", 'with {"what": "fox"}'),
        ("{{ call.id if call.id | length == 9 else raise_exception('nine') }}", "call00000"),
    ],
)
def test_calls_are_spelt_as_the_template_needs(read, model, call, expected):
    template = "{% for m in messages %}{% for call in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
    assert read([{"messages": [USER, LOGGED, RESULT]}], template) == tiny.token_ids(model, expected)


@pytest.mark.parametrize("name", ["t.jsonl", "t.json.gz"])
def test_a_record_past_the_cap_is_refused_unread(read, tmp_path, name):
    rows = [{"text": "a"}, {"text": "the cat " * 4_000_000}]
    data = lines(rows) if name == "t.jsonl" else json.dumps(rows, indent=0)
    (tmp_path / name).write_bytes(data.encode() if name == "t.jsonl" else gzip.compress(data.encode(), 1))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"(line 2|record 2): the record is longer .* larger --memory"):
        read(tmp_path / name, memory=Memory(resident() + 10**8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 10**6
    assert len(read(tmp_path / name, memory=Memory(resident() + 2 * 10**9))) > 100


def test_the_tools_of_many_chats_are_not_held(tmp_path):
    tools = [FUNCTION | {"name": f"tool {number}", "description": "fox " * 40} for number in range(40)]
    (path := tmp_path / "t.jsonl").write_text(lines([{"messages": [USER], "tools": tools}] * 300))
    tracemalloc.start()
    excerpts = corpus.sample(path, 64, 3584, True, lambda record: record.messages[0]["content"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(excerpts) == 300 and peak < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ 9 ** (9 ** (8 + messages | length)) }}", "seconds"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ 'ab' * 99 }}{% endfor %}{% endfor %}", "characters"),
        ("{{ 'ab ' * 10000000 }}", "bytes of memory|characters"),
        ("{% set text = 'a'.ljust(10 ** 10) %}", "bytes of memory"),
    ],
)
def test_a_template_without_end_is_stopped(model, monkeypatch, template, limit):
    if limit == "seconds":
        monkeypatch.setattr(chat_template.SECONDS, "most", 0.2)
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=f"its chat template is past the limit of \\S+ ({limit})"):
        Text(open_model(model), tiny.VOCABULARY).openings(8)
