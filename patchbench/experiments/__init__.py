"""What the commands and the API run: a grid, a sweep, a matrix, or the paper's pipeline."""
