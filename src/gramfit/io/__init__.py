"""Readers for CSV, Excel, Parquet and LIBSVM data files."""
