"""Approximate kernel models, whose training time is linear in the number of samples."""
