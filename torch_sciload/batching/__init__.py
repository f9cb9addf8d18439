"""From samples to batches, and from batches to a device."""
