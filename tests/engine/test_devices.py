"""A GPU's health report, with the CUDA driver and NVML replaced by mocks."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tiercel.models import devices

DRIVER_RESULTS = {
    "cuDeviceGet": [0],
    "cuDeviceGetName": [b"Mock\0\0"],
    "cuDeviceGetAttribute": [8],
    "cuDeviceGetUuid": [SimpleNamespace(bytes=bytes(16))],
    "cuDevicePrimaryCtxRetain": [1],
    "cuCtxSetCurrent": [],
    "cuMemGetInfo": [2**30, 2**31],
}


@pytest.fixture
def nvml(monkeypatch):
    bindings = Mock()
    for name in ("cuda", "cuda.bindings", "cuda.bindings.driver"):
        monkeypatch.setitem(sys.modules, name, bindings)
    monkeypatch.setattr(devices, "_call_driver", lambda function, *_: DRIVER_RESULTS[function])
    return bindings.nvml


def test_missing_nvml_is_initialized_once(nvml):
    nvml.init_v2.side_effect = RuntimeError("libnvidia-ml.so.1 not found")
    gpu = devices.GpuInfo(0)
    for _ in range(3):
        assert gpu.describe_health().endswith(" free")
    assert nvml.init_v2.call_count == 1


def test_failing_sensor_is_omitted_from_report(nvml):
    nvml.device_get_handle_by_uuid.return_value = 0
    nvml.device_get_temperature_v.return_value = 41
    nvml.device_get_total_ecc_errors.side_effect = RuntimeError("Not Supported")
    assert devices.GpuInfo(0).describe_health().endswith(" free, 41 C")
