"""Distinguishes the CUDA emulator from a physical GPU."""

import os

import pytest

ON_EMULATOR = "EMULATOR_LIBRARY_DIRECTORY" in os.environ  # set by tests/cuda_emulator/run

requires_emulator = pytest.mark.skipif(
    not ON_EMULATOR, reason="requires the emulator's fault injection or launch counters"
)
requires_hardware = pytest.mark.skipif(ON_EMULATOR, reason="too slow on the emulator")
