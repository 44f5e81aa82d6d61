"""Passes over chunks of rows, in this process or on a Dask cluster."""
