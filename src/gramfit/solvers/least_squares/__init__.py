"""Least squares and ridge regression, on features and on kernel matrices."""
