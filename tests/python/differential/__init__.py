"""Runs the same queries in the loader and in DuckDB. `scripts/compare` is the way in."""
