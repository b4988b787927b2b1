"""Measurements and findings to figures and tables."""
