"""Dense linear algebra on the host: LAPACK calls, triangular factors and scatter statistics."""
