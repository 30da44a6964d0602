"""Support for GGUF files.

Parsing a file's metadata takes seconds, so it is unpacked once into a cache directory in the layout
of transformers. An index in that directory refers to the tensors in the original file.
"""
