"""The workflows behind the commands: from a table to an evaluated model, and from a model to predictions."""
