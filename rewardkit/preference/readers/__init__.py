"""From files of any format to records."""
