"""A TRL config as our settings. The table of its keys is `core/trl_keys.py`."""
