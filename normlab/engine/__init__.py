"""Generates cases from an example, shrinks those that fail, and says what it found. It needs no torch."""
