"""Finding random generators, and giving each batch random numbers of its own."""
