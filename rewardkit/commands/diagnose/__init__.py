"""`audit`, `calibrate`, `inspect` and `study`."""
