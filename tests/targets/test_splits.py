"""--split-size and --metadata for GGUF. llama.cpp and the gguf package are the judges."""

import gguf
import pytest
import tiny
import torch
from numpy.testing import assert_array_equal
from outside import llama_logits, metadata
from rolls import restored


@pytest.fixture
def parts(cli, original, out):
    def run(size, budget=("--type", "Q8_0")):
        said = cli("quantize", original, *budget, "--split-size", size, "-o", out).stderr
        return sorted(out.parent.glob("out*.gguf")), said

    return run


def test_parts_hold_the_same_model(cli, original, parts, out):
    whole = out.with_name("whole.gguf")
    cli("quantize", original, "--type", "Q8_0", "-o", whole)
    files, _ = parts("400kB")
    assert [file.name for file in files] == [f"out-0000{n}-of-00005.gguf" for n in range(1, 6)]
    assert all(file.stat().st_size <= 400_000 for file in files)
    assert_array_equal(llama_logits(files[0], tiny.PROBES[0]), llama_logits(whole, tiny.PROBES[0]))
    ours, expected = restored(cli, files[2]), restored(cli, whole)
    assert ours.keys() == expected.keys() and all(torch.equal(ours[name], expected[name]) for name in ours)
    assert len(cli.json("verify", out)["files"]) == 5


def test_the_budget_covers_all_parts_and_a_new_run_leaves_none_of_the_old(parts, out):
    files, said = parts("60kB", ("--size", "1MB"))
    assert 980_000 < sum(file.stat().st_size for file in files) <= 1_000_000 and "a larger file of its own" in said
    assert len(parts("600kB", ("--size", "1MB"))[0]) == 2
    assert parts("1GB")[0] == [out]
    out.with_name("out.gguf.run.json").unlink()
    assert out not in parts("600kB", ("--size", "1MB"))[0]


def test_a_damaged_or_missing_part_is_named(cli, parts):
    files, _ = parts("400kB")
    files[3].write_bytes(files[3].read_bytes()[:-100] + bytes(100))
    assert files[3].name in cli("verify", files[0], status=1).output
    files[3].unlink()
    assert f"{files[3].name} is missing" in cli("verify", files[0], status=1).output
    assert files[3].name in cli("restore", files[0], "-o", "back.safetensors", status=2).stderr


def test_metadata_takes_the_types_that_llama_cpp_demands(built, original, out):
    given = {"general.name": "Zo\u00eb=1", "llama.context_length": "128", "my.text": "7", "my.number": "int:7"}
    given |= {"llama.rope.freq_base": "5e4", "tokenizer.ggml.add_bos_token": "bool:False"}
    built(original, "--size", "1MB", *(f"--metadata={key}={value}" for key, value in given.items()))
    stated = metadata(out)
    assert [stated[key] for key in given] == ["Zo\u00eb=1", 128, "7", 7, 5e4, False] and out.stat().st_size <= 1e6
    assert gguf.GGUFReader(out).fields["llama.context_length"].types == [gguf.GGUFValueType.UINT32]
    assert len(llama_logits(out, "The fox")) == tiny.VOCABULARY


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--metadata=general.name", "KEY=VALUE"),
        ("--metadata=general.architecture=qwen2", "cannot be set"),
        ("--metadata=tokenizer.ggml.tokens=a", "cannot be set"),
        ("--metadata=llama.context_length=4k", "whole number"),
        ("--metadata=llama.context_length=str:4", "reads it as int"),
        ("--metadata=llama.block_count=3", "cannot be set"),
        ("--metadata=tokenizer.ggml.eos_token_id=416", "to int:415"),
        ("--metadata=llama.new=4", "write int:"),
        ("--metadata=tensorroll.origins=x", "choose another"),
        ("--split-size=2", "give a unit"),
    ],
)
def test_refusals(refused, original, flag, message):
    assert message in refused(original, "--bits", 6, flag)
