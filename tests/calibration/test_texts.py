"""What `--text` and `--tokens` take."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
import tiny
import torch
from pyarrow import parquet

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import corpus, text
from tensorroll_cli.calibration.sampling import whole_sums
from tensorroll_cli.calibration.text import Text

CHATS = [
    [{"role": "user", "content": f"the cat {number}"}, {"role": "assistant", "content": "def main"}]
    for number in range(40)
]
TEMPLATE = "{% for m in messages %}[{{ m.role }}{{ m.name }}] {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def words(model):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return Text(open_model(model), tiny.VOCABULARY)


def write_lines(path, rows, **how):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), **how)
    return path


def test_chats_go_through_the_template_however_they_are_saved(words, tmp_path):
    end = words.vocabulary.tokens[words._special.ids["eos"]]
    expected = words.encode("".join(f"[user] the cat {n}{end}[assistant] def main{end}" for n in range(40)))
    rows = [{"id": 1, "messages": chat} for chat in CHATS]
    parts = [{"messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in c]} for c in CHATS]
    paths = [write_lines(tmp_path / "a.jsonl", rows), write_lines(tmp_path / "parts.ndjson", parts)]
    paths.append(write_lines(tmp_path / "B.JSONL", rows, encoding="utf-8-sig", newline="\r\n"))
    (tmp_path / "gaps.jsonl").write_text(paths[0].read_text().replace("\n", "\n \n").strip())
    with_nulls = [{"messages": [one | {"name": None} for one in chat], "text": None} for chat in CHATS]
    for name, table in (("a", with_nulls), ("b", [{"messages": json.dumps(chat)} for chat in CHATS])):
        paths.append(tmp_path / f"{name}.parquet")
        parquet.write_table(pyarrow.Table.from_pylist(table), paths[-1], row_group_size=7)
    for path in (*paths, tmp_path / "gaps.jsonl"):
        assert words.of_file(path, 64, 64, True) == expected, path


def test_documents_are_kept_apart(words, tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"text": "the cat"}, {"text": ""}, {"text": None}, {"text": "a\ud83d"}])
    end = words.start or [words._special.stops[0]]
    assert words.of_file(path, 64, 64, True) == words.encode("the cat") + end + words.encode("a?") + end


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("t.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("t.jsonl", b'{"title": "a", "answer": "b"}', "line 1: it has only title"),
        ("t.jsonl", b"5", "no object"),
        ("t.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3, record 2: not valid JSON"),
        ("t.json", b'{"text": ' + b"[" * 100_000, "nesting"),
        ("t.jsonl.gz", b'{"text": "a"}', "cannot be unpacked"),
        ("t.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-6], "cannot be unpacked"),
        ("t.jsonl", b'{"text": 5}', "must be a string"),
        ("t.jsonl", b'{"messages": [{"from": "human"}]}', '"role"'),
        ("t.jsonl", '{"text": "a"}'.encode("utf-16"), "UTF-8"),
        ("t.parquet", b"PAR1 and no more", "as Parquet"),
        ("t.txt", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_are_named(cli, original, tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    assert said in cli("calibrate", original, "--text", name, "-o", "m.stats", status=2).stderr


def test_chats_need_a_template(cli, model, tmp_path):
    (model / "chat_template.jinja").unlink(missing_ok=True)
    tiny.edit_json(model / "tokenizer_config.json", chat_template=None)
    write_lines(tmp_path / "t.jsonl", [{"messages": chat} for chat in CHATS])
    assert "has no chat template" in cli("calibrate", model, "--text", "t.jsonl", "-o", "m.stats", status=2).stderr


@pytest.mark.parametrize("name", ["long.txt", "long.jsonl", "long.json"])
def test_a_long_file_is_sampled_all_over_and_never_held(tmp_path, name):
    path = write_lines(tmp_path / name, ({"text": f"{number:06} " * 20} for number in range(40_000)))
    if name == "long.json":
        path.write_text(f"[{','.join(path.read_text().splitlines())}]")
    tracemalloc.start()
    records = corpus.sample(path, 8, 500, True, str)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    numbers = [int(record.text.split()[5]) for record in records if len(record.text.split()[5]) == 6]
    assert peak < path.stat().st_size / 20 and {number // 10_000 for number in numbers} == {0, 1, 2, 3}
    assert 4000 <= sum(len(record.text) for record in records) <= 8000
    assert "000001" in "".join(one.text for one in corpus.sample(path, 8, 500, False, str))


@pytest.mark.parametrize(
    ("repeats", "rows"), [((9000, 400, 400), (4, 4, 4)), ((9000, 40, 3), (10, 1, 1)), ((3,) * 3, (1, 1, 1))]
)
def test_several_files_share_the_sequences(words, tmp_path, repeats, rows):
    for letter, count in zip("xyz", repeats, strict=True):
        (tmp_path / letter).write_text(letter * count * (2 if count == 3 else 1))
    found = words.shared_windows([tmp_path / letter for letter in "xyz"], 32, 12)
    assert tuple(int((found == words.encode(letter)[0]).any(1).sum()) for letter in "xyz") == rows


def test_long_records_are_cut_as_they_are_sampled(tmp_path):
    chat = [{"role": "user", "content": "x" * 9000}] * 50
    path, rendered = write_lines(tmp_path / "t.jsonl", [{"text": "y" * 9000}, {"messages": chat}]), []
    excerpts = corpus.sample(path, 8, 100, True, lambda record: rendered.append(record) or str(record.messages))
    assert [len(excerpt.text) for excerpt in excerpts] == [100, 100]
    assert 400 <= len(str(rendered[0].messages)) < 600


def test_what_would_pass_the_cap_is_refused_before_it_is_read(cli, original, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "sample", None)
    table = pyarrow.table({"text": [f"{number} {'the cat ' * 50_000}" for number in range(100)]})
    parquet.write_table(table, tmp_path / "t.parquet", compression="zstd")
    with (tmp_path / "t.txt").open("wb") as file:
        file.truncate(1 << 28)
    command = "calibrate", original, "-o", "m.stats", "--memory", "10MB", "--text"
    assert "reading a page of t.parquet" in cli(*command, "t.parquet", status=2).stderr
    assert "give at least" in cli(*command, "t.txt", "--tokens", 10**7, status=2).stderr


def test_records_under_another_name_and_two_texts_to_score(cli, original, tmp_path):
    (tmp_path / "t.txt").write_text(json.dumps([{"id": 1, "messages": chat} for chat in CHATS], indent=1))
    assert "taken as plain text" in cli("calibrate", original, "--text", "t.txt", "--tokens", 32, "-o", "s").stderr
    assert "more than once" in cli("eval", "m", "--against", original, "--text", "a", "--text", "b", status=2).stderr


def test_more_files_than_sequences(words, tmp_path):
    for letter in (letters := "qxyzjk"):
        (tmp_path / letter).write_text(letter * 500)
    found = words.shared_windows([tmp_path / letter for letter in letters], 24, 2)
    assert found.shape == (2, 24) and {words.encode(letter)[0] for letter in letters} <= {*found.flatten().tolist()}


def test_the_amount(cli, original, tmp_path, refused):
    (tmp_path / "a.txt").write_text("the cat " * 900)
    write_lines(tmp_path / "b.jsonl", [{"messages": chat} for chat in CHATS])
    found = cli.json("calibrate", original, "--text", "a.txt", "--text", "b.jsonl", "--tokens", 600, "-o", "m.stats")
    assert (found["tokens"], found["text"]) == (600, "a.txt, b.jsonl")
    assert cli.json("calibrate", original, "--tokens", 40, "-o", "m.stats")["tokens"] == 40
    assert "add --calibrate" in refused(original, "--bits", 5, "--tokens", 500)
    assert "16 or more" in refused(original, "--bits", 5, "--calibrate", "--tokens", 0)
    assert "--memory" in refused(original, "--bits", 5, "--calibrate", "--tokens", 10**12)


def test_a_gpus_running_sums_are_whole_numbers_in_proportion():
    sums = whole_sums(torch.tensor([[1.0, 0, 3, 4], [0, 2e-30, 0, 0]]))
    assert sums.tolist() == [[1 << 37, 1 << 37, 1 << 39, 1 << 40], [0, 1 << 40, 1 << 40, 1 << 40]]
