from pathlib import Path

from ..runtime.errors import TensorRollError
from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = ("tensorroll verify smol.gguf", "tensorroll verify whisper.roll.safetensors --backend qsharp --blocks 32")
_BLOCKS = flags.roll("--blocks N", "Replay this many of a container's blocks through the gates.", int)
FLAGS = flags.ARTIFACT, _BLOCKS, *flags.RUNNING


def verify(terminal: Terminal, given: FlagValues, artifact: Path, blocks: int | None) -> None:
    """Check every byte of an artifact.

    It is compared with the checksums inside it and, if ARTIFACT.run.json is there, with that record. With --blocks, or
    on cudaq or qsharp, sampled blocks also go through the circuit there, and must agree with the butterfly.
    """
    from ..api.verify import verify
    from .summaries import counted

    result = verify(artifact, given.running, blocks=blocks)
    record = f"and the file matches {result.record}" if result.record else "there is no record beside it"
    passed = f"OK: the header and {result.tensors_checked} stored tensors match their checksums, {record}"
    passed = passed if result.tensors_checked else f"OK: the file matches {result.record}"
    lines = [f"{artifact}: {passed if result.ok else 'FAILED'}"]
    replay = result.replay
    if result.ok and replay:
        blocks_replayed = counted(replay.blocks, "block")
        lines.append(f"  {blocks_replayed} replayed on {replay.device}, to {replay.largest_difference:.1g}")
    terminal.show(result.as_json(), lines)
    if not result.ok:
        remedy = "" if result.replay else "; copy or build it again"
        raise TensorRollError(f"{artifact}: {'; '.join(result.problems)}{remedy}")
