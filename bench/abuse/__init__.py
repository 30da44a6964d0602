"""Stress tests. Each script starts its own server on loopback."""
