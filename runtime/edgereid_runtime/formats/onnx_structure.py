"""Reads the metadata and external data references of an ONNX file, without the onnx package or ONNX Runtime."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import METADATA_KEY, AnyManifest, decode_manifest_json

# From onnx.proto: each message's fields by number, as far as they lead to a tensor or to the metadata.
_SCHEMA = {
    "Model": {7: "Graph", 14: "Entry", 20: "Training", 25: "Function"},
    "Training": {1: "Graph", 2: "Graph"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "SparseTensor", 23: "SparseTensor"},
    "SparseTensor": {1: "Tensor", 2: "Tensor"},
    "Tensor": {13: "Entry"},  # its external data
    "Entry": {1: "bytes", 2: "bytes"},  # a key and its value
}


def read_manifest(path: Path) -> AnyManifest:
    """Returns the manifest of an exported file."""
    reject_external_data(path)
    return decode_manifest(read_metadata(path).get(METADATA_KEY), path)


def is_edgereid_export(path: Path) -> bool:
    """Returns whether an ONNX file has an edgereid manifest."""
    return METADATA_KEY in read_metadata(path)


def read_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata of any ONNX file."""
    with _memory_map_file(path) as model:
        return _parse_metadata(model, path)


def is_saturation_free_export(model: Path | bytes, source: object) -> bool:
    """Returns `Quantization.is_saturation_free` of an exported file or a serialized model, or False without one."""
    with _memory_map_file(model) if isinstance(model, Path) else nullcontext(model) as content:
        if content.find(b"is_saturation_free") < 0:  # parsing would copy the weights
            return False
        quantization = decode_manifest(_parse_metadata(content, source).get(METADATA_KEY), source).quantisation
    return bool(quantization and quantization.is_saturation_free)


def decode_manifest(text: str | None, source: object) -> AnyManifest:
    """Parses the JSON in an ONNX file's metadata. Raises EdgeReidError if it is missing, damaged or too new."""
    if text is None:
        raise EdgeReidError(f"{source} has no edgereid manifest: it was not made by `edgereid export`.")
    return decode_manifest_json(text, source)


def reject_external_data(path: Path) -> None:
    """Raises EdgeReidError if an ONNX file references external data.

    ONNX Runtime would resolve it against the working directory, and 1.23 allows any path on the disk.
    """
    with _memory_map_file(path) as model:
        if has_external_data(model, path):
            raise EdgeReidError(f"{path} names other files for its weights: it was not made by `edgereid export`.")


def has_external_data(model: bytes | mmap.mmap, source: object) -> bool:
    """Returns whether any tensor of a serialized ONNX model, however deeply nested, uses external data."""
    # External data requires this key, so a file without it need not be parsed.
    return model.find(b"location") >= 0 and _has_external_tensor(_parse_partial_model_proto(model, source))


def _parse_metadata(model: bytes | mmap.mmap, source: object) -> dict[str, str]:
    metadata = {}
    for entry in _parse_partial_model_proto(model, source).field14:
        key, value = b"".join(entry.field1), b"".join(entry.field2)
        metadata[key.decode(errors="replace")] = value.decode(errors="replace")
    return metadata


def _has_external_tensor(message: Any) -> bool:
    if message.DESCRIPTOR.name == "Tensor":
        return bool(message.field13)
    nested = (values for field, values in message.ListFields() if field.message_type)
    return any(map(_has_external_tensor, chain.from_iterable(nested)))


@contextmanager
def _memory_map_file(path: Path) -> Iterator[mmap.mmap]:
    if not path.stat().st_size:
        raise EdgeReidError(f"{path} is empty.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        yield model


def _parse_partial_model_proto(model: bytes | mmap.mmap, source: object) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _build_partial_model_proto_class().FromString(model[:])
    except DecodeError as error:
        raise EdgeReidError(f"{source} is cut off or is no ONNX file, so edgereid cannot load it.") from error


@cache
def _build_partial_model_proto_class() -> Any:
    """Builds a protobuf class that parses only the fields in `_SCHEMA`, each named "field" plus its number."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="onnx_structure.proto")
    for name, fields in _SCHEMA.items():
        message = schema.message_type.add(name=name)
        for number, field_type in fields.items():
            type_arguments = (
                {"type": "TYPE_BYTES"}
                if field_type == "bytes"
                else {"type": "TYPE_MESSAGE", "type_name": f".{field_type}"}
            )
            message.field.add(name=f"field{number}", number=number, label="LABEL_REPEATED", **type_arguments)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
