"""Hyperparameter searches, and the estimators that run one in `fit`."""
