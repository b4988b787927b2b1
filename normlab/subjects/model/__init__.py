"""A whole model, or one of its modules with the inputs that it had there. It is judged against itself."""
