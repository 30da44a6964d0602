"""Resolves a model's name to its configuration and to packed weights that the engine can run."""
