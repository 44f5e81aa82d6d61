"""Encoding of tables and arrays as feature matrices and targets."""
