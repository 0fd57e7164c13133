"""Looking at users' objects: what they hold, and whether two have the same content."""
