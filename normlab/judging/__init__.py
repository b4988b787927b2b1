"""Tensors to verdicts. It knows no op, and docs/method.md states its rules."""
