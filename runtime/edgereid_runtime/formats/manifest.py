"""Decodes the manifest, the metadata that an export stores about itself, and exports its types for both tasks."""

from typing import Literal, TypeAlias, TypeVar

import msgspec

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.detector_manifest import MAX_DETECTOR_SIDE, BoxParity, DetectorManifest
from edgereid_runtime.formats.manifest_fields import VERSION, Precision, Quantization, Target
from edgereid_runtime.formats.reid_manifest import (
    Accuracy,
    Change,
    Lighting,
    Manifest,
    Parity,
    Pipeline,
    Projection,
    Side,
    Threshold,
    Window,
)

__all__ = [
    "MAX_DETECTOR_SIDE",
    "METADATA_KEY",
    "VERSION",
    "Accuracy",
    "AnyManifest",
    "BoxParity",
    "Change",
    "DetectorManifest",
    "Lighting",
    "Manifest",
    "ManifestType",
    "Parity",
    "Pipeline",
    "Precision",
    "Projection",
    "Quantization",
    "Side",
    "Target",
    "Task",
    "Threshold",
    "Window",
    "decode_manifest_json",
    "decode_versioned_json",
    "reject_newer_format_version",
    "require_manifest_type",
]

METADATA_KEY = "edgereid"

Task = Literal["reid", "detection"]
Record = TypeVar("Record")
AnyManifest: TypeAlias = Manifest | DetectorManifest
ManifestType = TypeVar("ManifestType", Manifest, DetectorManifest)


class _Header(msgspec.Struct):
    version: int
    task: str | None = None


def require_manifest_type(manifest: AnyManifest, expected_type: type[ManifestType], source: object) -> ManifestType:
    """Returns `manifest`. Raises EdgeReidError if `source` is a detector in place of a re-ID model, or the reverse."""
    if isinstance(manifest, expected_type):
        return manifest
    if expected_type is Manifest:
        raise EdgeReidError(
            f"{source} is a person detector, which gives boxes and no embeddings. "
            "Pass a re-ID model, such as the model.onnx that `edgereid export intel-0287` writes."
        )
    raise EdgeReidError(
        f"{source} is a re-ID model, which gives embeddings and no boxes. "
        "Pass a detector, such as the detector.onnx that `edgereid export yolox-nano` writes."
    )


def decode_manifest_json(text: str, source: object) -> AnyManifest:
    """Decodes the manifest of a re-ID model or of a detector."""
    if decode_versioned_json(text, _Header, VERSION, source).task is None:
        return decode_versioned_json(text, Manifest, VERSION, source)
    return decode_versioned_json(text, DetectorManifest, VERSION, source)


def reject_newer_format_version(file_version: int, supported_version: int, source: object) -> None:
    """Raises EdgeReidError if the format of `source` is newer than `supported_version`. An older one is accepted."""
    if file_version > supported_version:
        raise EdgeReidError(
            f"{source} has format version {file_version}, and this edgereid reads up to {supported_version}. "
            "Upgrade edgereid."
        )


def decode_versioned_json(text: str, record_type: type[Record], version: int, source: object) -> Record:
    """Decodes versioned JSON. The version is checked first, since a newer layout may not parse."""
    try:
        reject_newer_format_version(msgspec.json.decode(text, type=_Header).version, version, source)
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError as error:
        raise EdgeReidError(f"{source} has a damaged manifest: {error}") from error
