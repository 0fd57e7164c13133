"""Streams built from steps, which the loader shards, shuffles and resumes by itself."""

from dataloader.pipes.pipe import IterableWrapper, IterDataPipe, Shuffler

__all__ = ["IterDataPipe", "IterableWrapper", "Shuffler"]
