"""A model, or one of its modules with the inputs that it had there, judged against itself or a baseline."""
