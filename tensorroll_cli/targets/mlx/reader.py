"""Reading an MLX folder: ours, or anyone's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ...models.families.base import Family
from ...models.language import LanguageModel
from ...models.parameters import HEAD
from ...models.steps import Raised, amount_raised
from ...runtime.documents import parse, read_json
from ...runtime.errors import InputError
from ...sources.safetensors.file import own_metadata
from ...sources.tensor import Tensor
from ..artifact import Files, OtherModelError, Restorable
from ..folder.reader import Folder
from ..origins import KEY, FileTensor, read_origins, restorables_of
from .modules import MlxModule, Scheme, modules_of
from .names import parameters_of


class MlxFolder(Folder):
    marks = ("tensorroll.mlx_sha256",)

    @classmethod
    def find(cls, path: Path) -> Files | None:
        files = super().find(path)
        if not files or any(map(cls.marked, files.weights)):
            return files
        with suppress(InputError):
            return files if own_metadata(files.weights[0]).get("format") == "mlx" else None
        return None

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        path = self.path / "config.json"
        stated = read_json(path).get("quantization")
        stated = stated if isinstance(stated, dict) else {}
        by_module = {name: scheme for name, scheme in stated.items() if isinstance(scheme, dict)}
        return {name: parse(Scheme, scheme, path) for name, scheme in (by_module | {"": stated}).items()}

    def _scheme(self, module: str) -> Scheme:
        return self._schemes.get(module) or self._schemes[""]

    def modules_of(self, tensors: Sequence[Tensor]) -> dict[str, MlxModule]:
        return modules_of(tensors, self._scheme)

    @property
    def _modules(self) -> dict[str, MlxModule]:
        return {name: module for name, module in self.modules.items() if isinstance(module, MlxModule)}

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        if language:
            return self._of_model(language)
        origins = read_origins(self.path, self.stated(KEY) if self.ours else None)
        held = {name: FileTensor(module.shape, module.matrix) for name, module in self._modules.items()}
        return restorables_of(self.path, origins, held)

    def _of_model(self, language: LanguageModel) -> list[Restorable]:
        modules = {Family.bare_name(name): module for name, module in self._modules.items()}
        family = language.family
        # mlx-lm turns the convolutions round and adds 1 to such a family's norms, when it loads or converts a model.
        raised = any(name.endswith("conv1d.weight") and module.shape[-1:] == (1,) for name, module in modules.items())
        added = {parameter.source.name: amount_raised(parameter.steps) for parameter in language.parameters if raised}
        parts = [parameter for parameter in parameters_of(language) if parameter.role != HEAD]
        if family.head().name in modules:
            parts.append(replace(language.embedding, name=family.head().name, role=HEAD))
        by_name = {}
        for part in parts:
            name = family.mlx_name(part.name)
            module = modules.get(name)
            shape = (part.expert.of, *part.shape) if part.expert else part.shape
            if module is None or [n for n in module.shape if n > 1] != [n for n in shape if n > 1]:
                cause = f"has the shape {list(module.shape)}, not {list(shape)}" if module else "is missing"
                raise OtherModelError(f"{self.path}: {name} {cause}")
            encoding = module.matrix(part.expert.number if part.expert else None, shape)
            amount = added.get(part.source.name)
            steps = (*part.steps, Raised(amount)) if amount else part.steps
            by_name[part.name] = Restorable(part.name, "F32", part.shape, (encoding,), steps)
        for whole in language.parameters:
            runs = language.split_runs(whole)
            if len(runs) > 1:
                encodings = []
                for number, run in enumerate(runs):
                    band = (number * run.shape[0], (number + 1) * run.shape[0]), None
                    encodings.append(by_name.pop(run.name).parts[0]._replace(slices=band))
                by_name[whole.name] = Restorable(whole.name, "F32", whole.shape, tuple(encodings))
        return list(by_name.values())
