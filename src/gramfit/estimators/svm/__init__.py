"""The six support vector machines."""
