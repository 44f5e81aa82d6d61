"""Solvers whose weight vector is confined to the span of a set of landmarks."""
