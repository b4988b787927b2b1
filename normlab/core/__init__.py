"""Plain data that every other folder shares. It imports no torch."""
