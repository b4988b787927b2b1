"""What people type, turned into checked values. Bad input is refused before torch is imported."""
