"""`LinearNeuron`, its summary, and least squares in rational arithmetic."""
