"""Where an epoch's tasks come from, one kind of source to a file."""
