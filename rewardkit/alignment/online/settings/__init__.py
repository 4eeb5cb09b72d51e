"""The settings of the online methods. They stay free of torch, for the sake of `--help`."""
