"""The parts of a `CachedDataset`."""
