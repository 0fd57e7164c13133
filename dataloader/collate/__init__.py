"""Turning a list of samples into a batch."""
