"""Checks graphs for TensorRT compatibility, and builds engines."""
