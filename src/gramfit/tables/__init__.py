"""Tables as they come from a file or a data frame, and the inference of their column types."""
