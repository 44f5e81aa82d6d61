"""Export to ONNX, in float64 and standard operators."""
