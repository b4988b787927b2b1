"""What runs in the other process, where a target can crash without harm."""
