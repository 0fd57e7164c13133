"""The worker's side: from a task to a batch."""
