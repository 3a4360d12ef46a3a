"""The README's first command, as it stands there."""

import re
import shlex
from pathlib import Path

from outside import ROOT, SMOL, call, real_model

from tensorroll_cli.calibration.scores import default_text

# On this text the file measures 0.021, and one of the same size without calibration 0.064.
MOST_KL = 0.032


def test_the_calibrated_command(cli):
    real_model(SMOL)
    command = shlex.split(
        re.search(r"(?m)^\$ tensorroll (quantize .*--calibrate.*)", (ROOT / "README.md").read_text())[1]
    )
    cli(*command)
    out = Path(command[-1])
    assert 0.99 * 90e6 <= out.stat().st_size <= 90e6
    Path("text.txt").write_text(default_text(8000))
    cli("eval", out, "--against", SMOL, "--text", "text.txt", "--max-kl", MOST_KL)
    prompt = ("-p", "Paris is the capital of", "-n", 4, "--temp", 0)
    assert "France" in call("llama-completion", "-m", out, "-no-cnv", *prompt)
