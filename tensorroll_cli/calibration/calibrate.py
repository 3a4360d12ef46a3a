"""From a checkpoint to its statistics file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..checkpoint import Checkpoint
from ..checkpoint.scan import refuse_non_finite, scan
from ..observer import warn
from ..planning.planner import is_copy_of_twin
from ..planning.statistics import Manifest, MatrixEntry, weights_digest, writing
from ..targets.model import Model, Role
from .network import Network, torch_session
from .sampling import write_text
from .sweep import Sweep
from .text import Text

SEQUENCES, LENGTH = 64, 224


def write_statistics(
    checkpoint: Checkpoint, model: Model, output: Path, text: Path | None, threads: int | None
) -> Manifest:
    words = Text(checkpoint)
    scans = scan([slot.source for slot in model.slots], threads)
    for name, found in scans.items():
        refuse_non_finite(name, found.non_finite)
    slots = [slot for slot in model.slots if slot.role != Role.EXACT and not is_copy_of_twin(slot, scans)]

    with torch_session(threads) as device:
        network, generator = Network(checkpoint, model, device), torch.Generator().manual_seed(0)
        length = min(LENGTH, network.context)
        tokens = words.file_windows(text, length, SEQUENCES, spread=True) if text else None
        count = SEQUENCES * length if tokens is None else tokens.numel()
        if count < SEQUENCES * length:
            warn(f"{text}: its sequences hold {count:,} tokens of the {SEQUENCES * length:,} wanted, so damping rises")
        manifest = Manifest(
            model=checkpoint.source.name,
            revision=checkpoint.source.revision,
            text=text.name if text else "written by the model",
            tokens=count,
            matrices={s.source.name: MatrixEntry(weights=weights_digest(scans[s.source.name].chunks)) for s in slots},
            others={
                s.source.name: weights_digest(scans[s.source.name].chunks) for s in model.slots if s.role == Role.EXACT
            },
            settings=model.settings,
        )
        with (
            writing(output, manifest, {slot.source.name: slot.shape for slot in slots}) as writer,
            TemporaryDirectory(prefix=f"{output.name}.activations-", dir=output.parent) as scratch,
        ):
            if tokens is None:
                tokens = write_text(network, words.openings(SEQUENCES), length, generator)
            for slot, curvature in Sweep(network, tokens, Path(scratch), generator).curvatures(slots):
                writer.add(slot.source.name, curvature)
    return writer.manifest
