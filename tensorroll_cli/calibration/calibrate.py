"""From a checkpoint to its statistics file."""

import shutil
from pathlib import Path

import torch

from .. import memory
from ..checkpoint import Checkpoint
from ..checkpoint.scan import digest, refuse_non_finite, scan
from ..files import check_space, partial_of
from ..journal import Journal, stamp
from ..observer import warn
from ..planning.planner import is_copy_of_twin
from ..planning.statistics import Manifest, MatrixEntry, Statistics, weights_digest, writing
from ..targets.model import Model, Role
from .network import Network, torch_session
from .progress import Progress
from .sampling import opened_with, write_text
from .sizes import TORCH_BYTES, Sizes
from .sweep import Sweep
from .text import Text

SEQUENCES, LENGTH = 64, 224


def write_statistics(
    checkpoint: Checkpoint, model: Model, output: Path, text: Path | None, threads: int | None, journal: Journal
) -> Manifest:
    words = Text(checkpoint)
    with torch_session(threads) as device:
        network, generator = Network(checkpoint, model, device), torch.Generator().manual_seed(0)
        length = min(LENGTH, network.context)
        tokens = words.file_windows(text, length, SEQUENCES, spread=True) if text else None
        tokens = (opened_with(words.openings(SEQUENCES), length) if tokens is None else tokens).to(device)
        if (count := tokens.numel()) < SEQUENCES * length:
            warn(f"{text}: its sequences hold {count:,} tokens of the {SEQUENCES * length:,} wanted, so damping rises")
        sizes = Sizes(network, count)
        needs = [sizes.sweeping(), *([] if text else [sizes.writing(len(tokens))])]
        room = memory.current().room(max(needs), 8, TORCH_BYTES)
        room = torch.cuda.mem_get_info()[0] // 2 if device.type == "cuda" else room

        kept = journal.section("Calibrating", {"the text": digest(tokens.cpu().numpy())}, as_asked=False)
        if kept.done.get("finished") == stamp(output):
            return Statistics(output).manifest
        scans = scan([slot.source for slot in model.slots], threads)
        for name, found in scans.items():
            refuse_non_finite(name, found.non_finite)
        slots = [slot for slot in model.slots if slot.role != Role.EXACT and not is_copy_of_twin(slot, scans)]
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
        folder, kept.data = journal.folder / "activations", partial_of(output)
        with writing(output, manifest, {slot.source.name: slot.shape for slot in slots}, resumable=True) as writer:
            progress = Progress(folder, kept, journal.commit)
            check_space(output, writer.bytes + sizes.on_disk(not text), folder.iterdir())
            earlier = [name for name in manifest.matrices if name in kept.done]
            if not (all(writer.keep(name, MatrixEntry(**kept.done[name])) for name in earlier) and progress.resume()):
                warn(f"what an earlier run left of {output} is damaged, so calibration starts afresh")
            if not text:
                points = torch.rand(length - 1, len(tokens), generator=generator)
                write_text(network, tokens, points, progress, room - needs[1].bytes)
            sweep = Sweep(network, tokens, torch.rand(tokens.shape, generator=generator), progress)
            for slot, curvature in sweep.curvatures(slots):
                kept.add(slot.source.name, writer.add(slot.source.name, curvature).as_json())
                del curvature
    kept.add("finished", stamp(output))
    journal.commit()
    shutil.rmtree(folder)
    return writer.manifest
