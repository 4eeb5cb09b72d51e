"""Python runs this first in the processes that `launchers` starts."""

import gc

# By default, the collector takes a sixth of the time of importing torch and transformers, and finds next to nothing.
gc.set_threshold(50_000, 5, 5)
