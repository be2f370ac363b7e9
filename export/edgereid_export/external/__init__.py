"""Adapts third-party ONNX models to the inputs and outputs of an edgereid export."""
