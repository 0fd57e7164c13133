"""From tasks to batches: scheduling, workers and the executors that run them."""
