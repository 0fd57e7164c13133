"""The parent's side: what lasts between epochs, the iterator, and the pool of workers."""
