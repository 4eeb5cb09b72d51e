"""What single values mean: labels, numbers, cells and the names of columns."""
