"""Any shapes, dtypes and budget give a file within the budget, which verifies and restores."""

import re
from itertools import pairwise, product

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rolls import normal, save
from safetensors.torch import load_file

import tensorroll_cli as tensorroll
from tensorroll_cli.runtime.errors import InputError
from tensorroll_cli.sources.windows import check_tiling

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
LENGTHS = st.sampled_from([32, 1, 2, 3, 7, 33, 64, 172, 256])
SHAPES = st.lists(LENGTHS | st.just(0), max_size=5).filter(lambda shape: np.prod(shape) <= 1 << 14)
SCALES = st.sampled_from([1, 0, 1e-38, 1e-6, 1e4])
BUDGETS = st.builds(tensorroll.Budget, bits=st.integers(1, 160).map(lambda eighths: eighths / 8)) | st.builds(
    tensorroll.Budget, size=st.integers(0, 200_000)
)


def check_round_trip(source, tensors, budget, out):
    try:
        (record,) = tensorroll.quantize(source, out, budget)
    except InputError as error:
        least = int(re.search(r"give at least --size (\d+)", str(error))[1])
        with pytest.raises(InputError, match="smallest possible"):
            tensorroll.quantize(source, out, tensorroll.Budget(size=least - 1))
        (record,) = tensorroll.quantize(source, out, budget := tensorroll.Budget(size=least))
    assert out.stat().st_size == record.artifacts[0].bytes <= budget.limit(sum(map(torch.numel, tensors.values())))
    assert tensorroll.verify(out).ok
    tensorroll.restore(out, plain := out.with_name("restored.safetensors"))
    back = load_file(plain)
    assert back.keys() == tensors.keys()
    for name, values in tensors.items():
        assert (back[name].shape, back[name].dtype) == (values.shape, values.dtype)
        assert back[name].isfinite().all() if values.dtype in FLOATS else torch.equal(back[name], values)


def filled(shape, dtype, scale):
    return torch.as_tensor(normal(*shape) * scale).to(dtype)


@settings(max_examples=15)
@given(
    matrix=st.builds(filled, st.tuples(LENGTHS, LENGTHS), st.sampled_from(FLOATS), SCALES),
    others=st.lists(
        st.builds(filled, SHAPES, st.sampled_from([*FLOATS, torch.float64, torch.int64, torch.bool]), SCALES),
        max_size=2,
    ),
    budget=BUDGETS,
)
def test_a_container(tmp_path_factory, matrix, others, budget):
    folder, tensors = tmp_path_factory.mktemp("roll"), {f"t{at}": one for at, one in enumerate([matrix, *others])}
    check_round_trip(save(folder / "m.safetensors", tensors), tensors, budget, folder / "out.safetensors")


@settings(max_examples=6)
@given(width=st.sampled_from([32, 24, 96, 256]), inner=LENGTHS, dtype=st.sampled_from(FLOATS), budget=BUDGETS)
def test_a_gguf_file(tmp_path_factory, width, inner, dtype, budget):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 1}
    model = tiny.write_model(tmp_path_factory.mktemp("gguf") / "model", dtype=dtype, **sizes)
    check_round_trip(model, load_file(model / "model.safetensors"), budget, model.with_name("out.gguf"))


@given(st.data())
def test_tilings_are_told_as_painting_tells_them(data):
    cuts = [sorted({0, 4, *data.draw(st.sets(st.integers(1, 3)))}) for _ in range(data.draw(st.integers(1, 3)))]
    boxes = list(product(*(pairwise(at) for at in cuts)))
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(0, len(boxes) - 1))
        boxes[at] = tuple((lo := data.draw(st.integers(0, 4 - b + a)), lo + b - a) for a, b in boxes[at])
    coats = np.zeros((4,) * len(cuts), int)
    for box in boxes:
        coats[tuple(slice(*pair) for pair in box)] += 1
    if (coats == 1).all():
        check_tiling(coats.shape, boxes)
    else:
        with pytest.raises(InputError, match="overlap"):
            check_tiling(coats.shape, boxes)
