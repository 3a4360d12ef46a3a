"""Reading a compressed-tensors folder: ours, or anyone's with integer, FP4 or FP8 weights by groups or by rows."""

from collections.abc import Sequence

from ...models.families.base import Family
from ...models.language import LanguageModel
from ...sources.tensor import Tensor
from ..artifact import Restorable
from ..folder.reader import Folder
from .modules import CompressedModule, modules_of

SOURCE_DTYPES = "tensorroll.source_dtypes"
"""By tensor, and under "" that of all the others. One that is named here but not stored is the embedding."""


class CompressedFolder(Folder):
    marks = ("tensorroll.weights_sha256",)

    @property
    def recognised(self) -> bool:
        return bool(self.ours)

    def modules_of(self, tensors: Sequence[Tensor]) -> dict[str, CompressedModule]:
        return modules_of(tensors)

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        modules, dtypes = dict(self.modules), {"": "F32"} if language or not self.ours else self.listed(SOURCE_DTYPES)
        if language:
            wanted = {one.name for one in (*language.modules, language.family.head())}
            modules = {name: one for name, one in modules.items() if language.family.bare_name(name) in wanted}
        for embedding in [one for name, one in modules.items() if Family.bare_name(name) == "embed_tokens.weight"][:1]:
            modules |= {name: embedding for name in dtypes if name and name not in modules}
        return [
            Restorable(name, dtypes.get(name, dtypes.get("", "")), one.shape, (one.encoding(bool(self.ours)),))
            for name, one in modules.items()
        ]
