"""`train-rm`, `align` and `judge train`."""
