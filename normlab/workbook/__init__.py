"""Notebooks to a results folder, and the command line."""
