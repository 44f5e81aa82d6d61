"""Type aliases, input validation, threads, compilation and formatting, shared by all layers."""
