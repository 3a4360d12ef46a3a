"""From a checkpoint to its statistics file."""

import shutil
from pathlib import Path

import torch

from ..models.language import LanguageModel
from ..models.parameters import Parameter
from ..planning.planner import is_copy_of_twin
from ..planning.statistics import Manifest, MatrixEntry, Statistics, weights_digest, writing
from ..runtime.errors import some
from ..runtime.files import check_space, partial_of
from ..runtime.jobs import Resources
from ..runtime.journal import stamp
from ..runtime.observer import warn
from ..sources.scan import digest, refuse_non_finite, scan
from .network import Network, torch_session
from .progress import Progress
from .sampling import opened_with, write_text
from .sizes import Sizes, claim
from .sweep import Sweep
from .text import Text

SEQUENCES, LENGTH = 64, 224


class Calibration:
    def __init__(self, language: LanguageModel, text: Path | None, resources: Resources) -> None:
        """Reads the text, and none of the matrices."""
        self._language, self._text, self._resources = language, text, resources
        words = Text(language)
        with torch_session(resources.threads) as device:
            self._network = Network(language, device)
        length = min(LENGTH, self._network.context)
        tokens = words.file_windows(text, length, SEQUENCES, spread=True) if text else None
        self._tokens = (opened_with(words.openings(SEQUENCES), length) if tokens is None else tokens).to(device)
        if (count := self._tokens.numel()) < SEQUENCES * length:
            warn(f"{text}: its sequences hold {count:,} tokens of the {SEQUENCES * length:,} wanted, so damping rises")
        self._sizes = Sizes(self._network, count)
        self.footprint = max([self._sizes.sweeping(), *([] if text else [self._sizes.writing(SEQUENCES)])])

    def write(self, output: Path) -> Manifest:
        journal = self._resources.journal
        assert journal, "its place in the work is kept there"
        room, (manifest, parameters) = claim(self._resources.memory, self.footprint), self._survey()
        kept = journal.section("Calibrating", {"the text": digest(self._tokens.cpu().numpy())}, as_asked=False)
        if kept.done.get("finished") == stamp(output):
            return Statistics(output).manifest
        folder, kept.data = journal.folder / "activations", partial_of(output)
        shapes = {one.source.name: one.shape for one in parameters}
        with torch_session(self._resources.threads), writing(output, manifest, shapes, resumable=True) as writer:
            progress = Progress(folder, kept, journal.commit)
            check_space(output, writer.bytes + self._sizes.on_disk(not self._text), folder.iterdir())
            earlier = [name for name in shapes if name in kept.done]
            if not (all(writer.keep(name, MatrixEntry(**kept.done[name])) for name in earlier) and progress.resume()):
                warn(f"what an earlier run left of {output} is damaged, so calibration starts afresh")
            for parameter, statistics in self._sweep(progress, room).statistics(parameters):
                kept.add(parameter.source.name, writer.add(parameter.source.name, statistics).as_json())
                del statistics
        kept.add("finished", stamp(output))
        journal.commit()
        shutil.rmtree(folder)
        measured = writer.manifest.matrices
        if idle := [one.source.name for one in parameters if one.expert and not measured[one.source.name].samples]:
            warn(f"no token reached {some(idle)}, so they have no statistics; a more varied --text may reach them")
        return writer.manifest

    def _survey(self) -> tuple[Manifest, list[Parameter]]:
        """The matrices to measure are those that are not copies."""
        language = self._language
        scans = scan([one.source for one in language.parameters], self._resources)
        for name, found in scans.items():
            refuse_non_finite(name, found.non_finite)
        parameters = [one for one in language.parameters if one.role.matrix and not is_copy_of_twin(one, scans)]
        digests = {name: weights_digest(found.chunks) for name, found in scans.items()}
        manifest = Manifest(
            model=language.checkpoint.source.name,
            revision=language.checkpoint.source.revision,
            text=self._text.name if self._text else "written by the model",
            tokens=self._tokens.numel(),
            matrices={one.source.name: MatrixEntry(weights=digests[one.source.name]) for one in parameters},
            others={one.source.name: digests[one.source.name] for one in language.parameters if not one.role.matrix},
            settings=language.settings,
        )
        return manifest, parameters

    def _sweep(self, progress: Progress, room: int) -> Sweep:
        """All chance is drawn at the start, so that a resumed run meets the same."""
        network, tokens, generator = self._network, self._tokens, torch.Generator().manual_seed(0)
        if not self._text:
            room = torch.cuda.mem_get_info()[0] // 2 if network.device.type == "cuda" else room
            points = torch.rand(tokens.shape[1] - 1, len(tokens), generator=generator)
            write_text(network, tokens, points, progress, max(room - self._sizes.writing(len(tokens)).bytes, 0))
        return Sweep(network, tokens, torch.rand(tokens.shape, generator=generator), progress)
