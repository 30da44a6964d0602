"""Structured output: reasoning, tool calls and output formats.

A grammar constrains the model to the exact format, so the output parser needs no heuristics.
This package does not import the rest of `tiercel.node`.
"""
