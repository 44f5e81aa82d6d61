"""The dual solver of the support vector machines, and their formulations."""
