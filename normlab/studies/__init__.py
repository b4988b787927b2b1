"""What notebooks and commands call."""
