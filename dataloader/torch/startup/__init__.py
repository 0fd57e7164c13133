"""This folder is on the `PYTHONPATH` of a program that `python -m dataloader.torch` runs."""
