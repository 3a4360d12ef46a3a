"""Writes the JSON Schemas from the models that read and write the documents, so that the two cannot differ."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from tensorroll_cli.api.doctor import Report
from tensorroll_cli.backends.circuits.trace import GateTrace
from tensorroll_cli.calibration.scores import Evaluation
from tensorroll_cli.commands import results
from tensorroll_cli.execution.record import Record
from tensorroll_cli.execution.verification import Verification
from tensorroll_cli.ir import program
from tensorroll_cli.ir.ops import Ir
from tensorroll_cli.planning.document import Plan, TensorPlan
from tensorroll_cli.publishing.ledger import Release
from tensorroll_cli.runtime.documents import SEAL_KEY, Document
from tensorroll_cli.statistics import file as statistics
from tensorroll_cli.targets.artifact import StoredTensor
from tensorroll_cli.targets.roll import manifest as container


class Failure(Document):
    """It is printed without pydantic, which a usage error should not wait for."""

    error: str
    exit_status: Literal[1, 2, 3, 130]


class GgufListing(Document):
    kind: Literal["gguf"] = "gguf"
    bytes: int
    metadata: dict[str, str | bool | int | float]
    tensors: tuple[StoredTensor, ...]


class FolderListing(Document):
    kind: Literal["compressed-tensors", "mlx"]
    bytes: int
    tensors: tuple[StoredTensor, ...]


def listing(kind: str, document: type[BaseModel], **more: Any) -> type[BaseModel]:
    """`inspect` prints a document with its kind added."""
    fields = {name: (field.annotation, field) for name, field in document.model_fields.items()}
    return create_model(f"{kind.title()}Listing", kind=Literal[kind], **fields, **more)


def sealed(document: type[BaseModel]) -> type[BaseModel]:
    """A file that we wrote ends in a key that shows whether it has been edited."""
    return create_model(
        document.__name__, __base__=document, __doc__=document.__doc__, **{SEAL_KEY: (str | None, None)}
    )


TOTALS = dict[str, dict[Literal["leaves", "weights", "bytes", "saved"], int]]
LISTINGS = (
    results.CheckpointListing
    | GgufListing
    | FolderListing
    | listing("roll", container.ContainerManifest, bytes=int, decisions=TOTALS)
    | listing("statistics", statistics.StatisticsManifest)
    | listing("plan", Plan, edited=bool, decisions=TOTALS | None)
    | listing("ir", Ir)
    | listing("program", program.ProgramManifest)
    | listing("record", Record)
    | listing("trace", GateTrace)
)
DOCUMENTS: dict[str, tuple[str, Any]] = {
    "plan": ("A plan, whole or in its short form", sealed(Plan) | dict[str, TensorPlan]),
    "ir": ("An IR, from build-ir or written by hand", sealed(Ir)),
    "program": ("program.json", sealed(program.ProgramManifest)),
    "record": ("OUT.run.json and OUT.failed.json", Record),
    "statistics": ("The manifest in a statistics file's header", statistics.StatisticsManifest),
    "container": ("The manifest in a roll container's header", container.ContainerManifest),
    "trace": ("trace.json, the gates of a simulator's program", GateTrace),
    "release": ("release.json, which release also prints with --json", Release),
    "doctor": ("What doctor writes with -o or --json", sealed(Report)),
    "eval-result": ("What eval prints with --json", Evaluation),
    "verify-result": ("What verify prints with --json", Verification),
    "run-result": ("What quantize, run and restore print with --json", results.RunResult),
    "plan-result": ("What plan prints with --json", results.PlanResult),
    "build-ir-result": ("What build-ir prints with --json", results.BuildIrResult),
    "lower-result": ("What lower prints with --json", results.LowerResult),
    "serve-result": ("What serve prints with --json, once it listens", results.ServeResult),
    "calibrate-result": ("What calibrate prints with --json", results.CalibrateResult),
    "inspect-result": ("What inspect prints with --json", LISTINGS),
    "error": ("What a command prints with --json when it fails before it has a result", Failure),
}


class Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def field_is_required(self, field: Any, total: bool) -> bool:
        """Nulls are left out when a document is written."""
        return super().field_is_required(field, total) and field["schema"]["type"] != "nullable"

    def model_fields_schema(self, schema: Any) -> dict[str, Any]:
        """`Document` refuses unknown keys in a validator, which a schema cannot see."""
        return super().model_fields_schema(schema) | {"additionalProperties": False}


def schemas() -> dict[str, str]:
    made = {}
    for name, (title, kind) in DOCUMENTS.items():
        schema = TypeAdapter(kind).json_schema(schema_generator=Generator)
        headed = {"$schema": Generator.schema_dialect, "title": title} | schema | {"title": title}
        made[f"{name}.schema.json"] = json.dumps(headed, indent=1) + "\n"
    return made


if __name__ == "__main__":
    for file, content in schemas().items():
        Path(__file__).with_name(file).write_text(content)
