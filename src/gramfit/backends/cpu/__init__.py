"""The CPU back end: compiled kernel loops, the kernel cache and SMO."""
