"""Triton kernels on a CPU, and the trace of what they do."""
