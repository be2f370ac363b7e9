"""Adapts a third-party YOLOX or Ultralytics ONNX file to the interface of an exported person detector."""
