"""Checkpoints that were published with quantized weights."""
