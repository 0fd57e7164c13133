"""`python -m dataloader.bottleneck script.py` says why a training loop waits."""
