"""Stores a TensorRT engine as a plain .plan, which trtexec loads, and a .plan.json that describes it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import VERSION, AnyManifest, decode_manifest_json, decode_versioned_json
from edgereid_runtime.system.files import atomic_write, read_text

Library = Literal["tensorrt", "tensorrt_rtx"]
MAX_BATCH = 1024
WORKSPACE_MIB = 512  # leaves memory on a 4 GB Jetson for the builder itself and the desktop


class PlanRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Describes an engine in its .plan.json: the hash of its bytes, what built it, and the model's manifest."""

    version: int = VERSION  # one version covers the manifest and this record around it
    sha256: str
    library: Library
    library_version: str
    gpu: str | None  # None when built without one, and so never run
    compute_capability: str | None
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]
    manifest: AnyManifest


class _StoredPlanRecord(PlanRecord, frozen=True, kw_only=True):
    manifest: msgspec.Raw  # type: ignore[assignment]  # msgspec cannot decode a union of untagged structs


@dataclass(frozen=True)
class Plan:
    """Holds a serialized engine in memory, with its record and its file path."""

    path: Path
    engine: bytes
    record: PlanRecord


def read_plan(path: Path) -> Plan:
    """Reads an engine and its record. The hash check keeps a truncated or mismatched file from TensorRT."""
    if not get_plan_record_path(path).is_file():
        raise EdgeReidError(
            f"{get_plan_record_path(path)} is missing. Copy it along with the plan, or {format_rebuild_hint(path)}"
        )
    record = decode_plan_record(read_text(get_plan_record_path(path)), get_plan_record_path(path))
    engine = path.read_bytes()
    if hashlib.sha256(engine).hexdigest() != record.sha256:
        raise EdgeReidError(
            f"{path} is not the file that {get_plan_record_path(path).name} describes: it is cut off, or from another "
            f"build. Copy both again, or {format_rebuild_hint(path)}"
        )
    return Plan(path, engine, record)


def decode_plan_record(text: str, source: object) -> PlanRecord:
    """Parses the JSON of a .plan.json. Raises EdgeReidError if it is damaged or too new."""
    fields = msgspec.structs.asdict(decode_versioned_json(text, _StoredPlanRecord, VERSION, source))
    fields["manifest"] = decode_manifest_json(bytes(fields["manifest"]).decode(), source)
    return PlanRecord(**fields)


def write_plan(plan: Plan) -> None:
    """Writes an engine and its record. Neither replaces an existing file until both are complete on disk."""

    def write_engine() -> None:
        """Writes the engine, just before its record is renamed."""
        with atomic_write(plan.path) as temporary_path:
            temporary_path.write_bytes(plan.engine)

    with atomic_write(get_plan_record_path(plan.path), before_replace=write_engine) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(plan.record)))


def rename_stale_engine(path: Path) -> Path | None:
    """Renames a plan whose ONNX file is about to change, and returns its new path, or None if there is no plan.

    It still loads under its new name.
    """
    stale_path = path.with_suffix(".stale.plan")
    if not path.exists():
        return None
    path.replace(stale_path)
    if get_plan_record_path(path).exists():
        get_plan_record_path(path).replace(get_plan_record_path(stale_path))
    return stale_path


def get_plan_record_path(path: Path) -> Path:
    """Returns the path of a plan's record: model.plan.json for model.plan."""
    return path.with_name(f"{path.name}.json")


def format_rebuild_hint(path: Path) -> str:
    """Returns the final clause of an error message, with the command that rebuilds this plan."""
    return f"rebuild it on this device: edgereid build {path.with_suffix('.onnx')}"
