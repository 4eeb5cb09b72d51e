"""From rows to token ids, and from those to batches."""
