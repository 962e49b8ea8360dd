"""The cases of `benchmarks.onnx_ops`: `forms` says what one is, and `table` lists them."""
