"""The parts of a `ChunkedDataset`."""
