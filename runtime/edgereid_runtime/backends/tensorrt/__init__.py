"""Runs engines with TensorRT or TensorRT-RTX."""
