"""Benchmarks of Tiercel against baseline servers and hardware limits: `python -m bench --help`."""

import os

os.environ.pop("TIERCEL_DATABASE_URL", None)  # A benchmark must not write to a real database.
