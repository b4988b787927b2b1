"""What is judged: how to make named inputs, and what the true results are."""
