"""Parameters to frozen cases. Imports no torch, so bad input is refused at once."""
