"""Runs a model in the calling process, with the api's translation and the node's jobs."""
