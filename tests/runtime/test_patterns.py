import re

import pytest

from tensorroll_cli.runtime.errors import InputError
from tensorroll_cli.runtime.patterns import matches

NAMES = ["model.layers.0.self_attn.q_proj.weight", "model.layers.12.mlp.down_proj.weight", "a{d", "x{e<=1}"]


@pytest.mark.parametrize(
    "pattern", [r"\.\d{2}\.", r"(q|k)_proj", r"(?i)MLP", r"\.\d{,1}\.", "a{d", r"a\{d", "x{e<=1}", r"\N{DIGIT ONE}"]
)
def test_a_pattern_means_what_it_does_to_re(pattern):
    assert matches([pattern], NAMES, "--set") == [{name for name in NAMES if re.search(pattern, name)}]


@pytest.mark.parametrize("pattern", ["a{100000000}", "((a{1000}){1000}){1000}", "(" * 30 + "a" + ")+" * 30])
def test_repeats_that_would_fill_the_memory_are_refused(pattern):
    with pytest.raises(InputError, match="takes too long"):
        matches([pattern], NAMES, "--set")
