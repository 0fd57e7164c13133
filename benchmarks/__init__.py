"""Benchmarks, run from the repository's root.

    python -m benchmarks            ten kinds of work beside the peers, and five real libraries
    python -m benchmarks.wide       unusual sizes, shapes and options, beside torch
    python -m benchmarks.features   what single features cost or save
    python -m benchmarks.classes    the cache, the chunks and the buckets
    python -m benchmarks.remote     workers on Ray, beside Ray Data

No module imports a loader at its top unless it is that loader's adapter, so a measuring process
holds only the library that it measures.
"""
