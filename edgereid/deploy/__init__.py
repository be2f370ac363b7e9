"""Exports a trained model to ONNX, builds its TensorRT engine, and benchmarks it."""
