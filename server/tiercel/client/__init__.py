"""A small client for any OpenAI-compatible server, used by the CLI and the benchmarks."""
