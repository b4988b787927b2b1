"""Generates cases, shrinks those that fail and names their kinds. It needs no torch."""
