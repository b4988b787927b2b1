"""The detectors that apply to any op."""
