"""Tensors to error statistics and verdicts. It knows no op."""
