"""Public ONNX files, run as they come, beside ONNX Runtime."""
