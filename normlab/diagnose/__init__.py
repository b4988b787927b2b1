"""Measurements to findings."""
