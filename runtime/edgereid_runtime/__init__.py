"""Holds what a device runs: images, backends, the embedder and the gallery. It needs neither torch nor onnx."""

import os

# ONNX Runtime reports home unless this is set before it initialises.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
