"""The detectors that know the operands of a norm."""
