"""What the engine knows of the two norms: their hard inputs, and the kinds that need their operands."""
