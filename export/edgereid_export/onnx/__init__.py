"""Creates and transforms ONNX graphs."""
