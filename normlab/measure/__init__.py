"""Tensors to numbers: inputs, the float64 reference, error figures and verdicts."""
