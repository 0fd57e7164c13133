"""Awkward but ordinary programs, each run under torch's loader and under both of ours.

`programs` picks the parts for a seed, `source` writes them out as Python, `training` is the loop
that each program runs, `runner` gives each run a process, and `oracle` judges what came out.
"""
