"""Every use of a private torch or Triton name. tests/test_internals.py lists those names."""
