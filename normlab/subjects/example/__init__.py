"""The op that a user defines with a reference and an example."""
