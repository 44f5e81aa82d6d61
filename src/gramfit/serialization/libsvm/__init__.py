"""LIBSVM's model files and range files."""
