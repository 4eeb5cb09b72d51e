"""From a record, whatever its columns are called, to a `Row`."""
