"""Model files: gramfit format, LIBSVM and ONNX."""
