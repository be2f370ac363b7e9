"""Quantizes an ONNX graph to INT8: measures activation ranges, inserts Q/DQ pairs, and finds the sensitive layers."""
