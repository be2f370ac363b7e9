"""Converts models to ONNX and to FP16, checks their graphs, and builds TensorRT engines."""
