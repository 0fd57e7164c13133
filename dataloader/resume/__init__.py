"""Where a run stands, and the saved form of that."""
