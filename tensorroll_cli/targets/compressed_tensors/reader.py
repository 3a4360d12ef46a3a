"""Reading a compressed-tensors folder: ours, or anyone's with integer, FP4 or FP8 weights by groups or by rows."""

from collections.abc import Sequence

from ...models.families import is_embedding_module
from ...models.language import LanguageModel
from ...models.steps import Transposed
from ...sources.safetensors.file import read_metadata
from ...sources.tensor import Tensor
from ..artifact import Restorable
from ..folder.reader import Folder
from .modules import CompressedModule, modules_of

SOURCE_DTYPES = "tensorroll.source_dtypes"
"""By tensor, and under "" that of all the others. One that is named here but not stored is the embedding."""
TRANSPOSED = "tensorroll.transposed"
"""Its keys name the matrices that the source has as [inputs, outputs]. It is left out if there are none."""


class CompressedFolder(Folder):
    marks = ("tensorroll.weights_sha256",)

    @property
    def recognised(self) -> bool:
        return bool(self.ours)

    def modules_of(self, tensors: Sequence[Tensor]) -> dict[str, CompressedModule]:
        return modules_of(tensors)

    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        modules = dict(self.modules)
        dtypes = self.listed(SOURCE_DTYPES) if self.ours and not language else {"": "F32"}
        if language:
            wanted = {part.name for part in (*language.modules, language.family.head())}
            modules = {name: module for name, module in modules.items() if language.family.bare_name(name) in wanted}
        if embedding := next(filter(is_embedding_module, modules), None):
            modules |= {name: modules[embedding] for name in dtypes if name and name not in modules}
        usual_dtype = dtypes.get("", "")
        ours = bool(self.ours)
        transposed = self.listed(TRANSPOSED) if ours and TRANSPOSED in read_metadata(self.ours[0]) else {}
        restorables = []
        for name, module in modules.items():
            steps = (Transposed(),) if name in transposed else ()
            dtype = dtypes.get(name, usual_dtype)
            restorables.append(Restorable(name, dtype, module.shape, (module.encoding(ours),), steps))
        return restorables
