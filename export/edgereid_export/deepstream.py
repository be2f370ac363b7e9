"""Renders the configuration files with which DeepStream loads an export."""

import json
import re
from pathlib import Path

from edgereid_runtime.backends.protocol import get_default_batch_size
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.formats.plan import WORKSPACE_MIB

# Control characters, Unicode line breaks, surrogates from non-UTF-8 bytes, and characters that YAML forbids.
_INVALID_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_PIXEL_SCALE = 1 / 255
# NVIDIA's values in config_tracker_NvDCF_accuracy.yml
_NVIDIA_HISTORY_SIZE = 100
_NVIDIA_FEATURE_SIZE = 256


def render_deepstream_configs(model: Path, manifest: Manifest) -> dict[Path, str]:
    """Returns the text of each configuration file by its path beside `model`. Only a pipeline export has any."""
    if not manifest.pipeline:
        return {}
    name = format_config_relative_model_path(model)
    engine = f"{name.removesuffix(model.suffix)}.plan"
    return {
        model.with_suffix(".tracker.yml"): _render_tracker_config(name, engine, manifest),
        model.with_suffix(".nvinfer.txt"): _render_nvinfer_config(name, engine, manifest),
    }


def format_config_relative_model_path(model: Path) -> str:
    """Returns the path of `model` relative to its configuration. Raises EdgeReidError unless it is plain text."""
    name = f"./{model.name}"
    if _INVALID_CHARACTER_PATTERN.search(name):
        raise EdgeReidError(
            f"The output name {model.name!r} is not plain text, which a DeepStream configuration needs. Rename it."
        )
    return name


def _compute_reid_history_size(embedding_width: int) -> int:
    """Returns the largest `reidHistorySize` whose feature gallery is no larger than that of NVIDIA's own model.

    The tracker allocates history size x `maxTargetsPerStream` x width floats for each stream, and needs at least 1.
    """
    return max(1, _NVIDIA_HISTORY_SIZE * _NVIDIA_FEATURE_SIZE // max(embedding_width, _NVIDIA_FEATURE_SIZE))


def _render_tracker_config(model: str, engine: str, manifest: Manifest) -> str:
    return f"""\
# An edgereid model for DeepStream's tracker. Put this in place of the ReID section of a copy of
# config_tracker_NvDCF_accuracy.yml. Keep that copy beside the model, and start DeepStream in their folder.
ReID:
  reidType: 2  # 2 for NvDCF's re-association, 1 for NvDeepSORT
  onnxFile: {_quote_yaml_string(model)}
  # `edgereid build` makes this engine on the device.
  modelEngineFile: {_quote_yaml_string(engine)}
  # The graph carries its own precision. Another mode would let TensorRT lower the layers that must stay in FP32.
  networkMode: 0
  batchSize: {get_default_batch_size(manifest, on_gpu=True)}
  workspaceSize: {WORKSPACE_MIB}
  reidFeatureSize: {manifest.embedding_width}
  # Each stream takes reidHistorySize x reidFeatureSize x maxTargetsPerStream x 4 bytes of GPU memory.
  reidHistorySize: {_compute_reid_history_size(manifest.embedding_width)}
  inferDims: [3, {manifest.height}, {manifest.width}]
  inputOrder: 0  # channels first
  colorFormat: 0  # RGB
  offsets: [0.0, 0.0, 0.0]
  netScaleFactor: {_PIXEL_SCALE}
  keepAspc: 0  # the model knows stretched crops, not padded ones
  addFeatureNormalization: 0  # the vectors already have unit length
  outputReidTensor: 0  # 1 attaches each vector to its object
"""


def _render_nvinfer_config(model: str, engine: str, manifest: Manifest) -> str:
    return f"""\
# An edgereid model as a secondary model of DeepStream's nvinfer. It attaches a vector to each object as tensor meta.
[property]
gie-unique-id=2
operate-on-gie-id=1
# Name your detector's class for people here, or every object is embedded.
#operate-on-class-ids=0
process-mode=2
network-type=100
output-tensor-meta=1
onnx-file={_escape_key_file_value(model)}
# `edgereid build` makes this engine on the device.
model-engine-file={_escape_key_file_value(engine)}
# The graph carries its own precision. Another mode would let TensorRT lower the layers that must stay in FP32.
network-mode=0
strongly-typed=1
batch-size={get_default_batch_size(manifest, on_gpu=True)}
workspace-size={WORKSPACE_MIB}
infer-dims=3;{manifest.height};{manifest.width}
model-color-format=0
offsets=0.0;0.0;0.0
net-scale-factor={_PIXEL_SCALE}
# The model knows crops that were stretched bilinearly. By default nvinfer takes the nearest pixel.
maintain-aspect-ratio=0
scaling-filter=1
scaling-compute-hw=1
"""


def _quote_yaml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # valid YAML, as long as no surrogate pair is escaped


def _escape_key_file_value(text: str) -> str:
    return text.replace("\\", "\\\\")  # GLib key files have no quoting; other escapes are for refused characters
