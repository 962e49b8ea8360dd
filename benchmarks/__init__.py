"""Foldwise beside native ggml, ONNX Runtime and OpenVINO. Run `python -m benchmarks --help`."""
