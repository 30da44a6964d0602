"""The exception that the benchmarks raise."""


class BenchError(Exception):
    """A server failed to build or start, or its response does not match the workload."""
