"""Finds the GPUs, and opens the device that a node's models run on."""

import ctypes
import logging
from contextlib import suppress
from functools import cached_property
from typing import Any
from uuid import UUID

from tiercel import _engine
from tiercel.errors import StartError, format_size
from tiercel.process import numa, resources
from tiercel.settings import Settings

_log = logging.getLogger(__name__)
_MIN_COMPUTE_CAPABILITY = (8, 0)
_NO_DRIVER_MESSAGE = "no NVIDIA driver is installed"


class NoGpuError(Exception):
    """No GPU is usable. The message gives the reason."""


class GpuInfo:
    """A GPU's properties and telemetry, from the CUDA driver and NVML."""

    def __init__(self, index: int) -> None:
        from cuda.bindings.driver import CUdevice_attribute

        self.index, self._handle = index, _call_driver("cuDeviceGet", index)[0]
        [padded_name] = _call_driver("cuDeviceGetName", 96, self._handle)
        self.name: str = padded_name.split(b"\0")[0].decode()
        self.capability: tuple[int, ...] = tuple(
            _call_driver("cuDeviceGetAttribute", attribute, self._handle)[0]
            for attribute in (
                CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._uuid = f"GPU-{UUID(bytes=_call_driver('cuDeviceGetUuid', self._handle)[0].bytes)}"
        self._context: Any = None

    def __str__(self) -> str:
        return f"cuda:{self.index} ({self.name}, sm_{self.capability[0]}{self.capability[1]})"

    def get_memory_info(self) -> tuple[int, int]:
        """Return free and total bytes. This retains the primary context, as the engine does."""
        self._context = self._context or _call_driver("cuDevicePrimaryCtxRetain", self._handle)[0]
        _call_driver("cuCtxSetCurrent", self._context)
        free, total = _call_driver("cuMemGetInfo")
        return free, total

    def describe_health(self) -> str:
        """Return a one-line report. Never raise: a telemetry failure must not stop a node."""
        try:
            free, total = self.get_memory_info()
        except NoGpuError as error:
            return f"{self}: {error}"
        readings = [f"{format_size(free)} of {format_size(total)} free"]
        if self._nvml_handle is not None:
            for read_sensor in (self._read_temperature, self._read_memory_errors):
                with suppress(Exception):  # Old drivers lack functions, and many GPUs have no ECC.
                    readings.append(read_sensor())
        return f"{self}: {', '.join(readings)}"

    def _read_temperature(self) -> str:
        from cuda.bindings import nvml

        sensor = nvml.TemperatureSensors.TEMPERATURE_GPU
        return f"{nvml.device_get_temperature_v(self._nvml_handle, sensor)} C"

    def _read_memory_errors(self) -> str:
        from cuda.bindings import nvml

        counter = nvml.MemoryErrorType.UNCORRECTED, nvml.EccCounterType.VOLATILE_ECC
        return f"{nvml.device_get_total_ecc_errors(self._nvml_handle, *counter)} memory errors"

    @cached_property
    def _nvml_handle(self) -> int | None:
        """None if NVML is unavailable, as in some containers. Initialization is tried once."""
        try:
            from cuda.bindings import nvml

            nvml.init_v2()
            return int(nvml.device_get_handle_by_uuid(self._uuid))
        except Exception as error:  # The loader and NVML raise unrelated exception types.
            _log.debug("NVML is unavailable for %s: %s", self, error)
            return None


def list_usable_gpus() -> list[GpuInfo]:
    """Return at least one GPU, or raise NoGpuError."""
    try:
        ctypes.CDLL("libcuda.so.1")  # Importing the bindings would slow a start without a GPU.
    except OSError:
        raise NoGpuError(_NO_DRIVER_MESSAGE) from None
    if not _engine.has_cuda():
        raise NoGpuError("Tiercel was built without CUDA; install a CUDA toolkit and reinstall")
    _call_driver("cuInit", 0)
    gpus = list(map(GpuInfo, range(_call_driver("cuDeviceGetCount")[0])))
    if usable := [gpu for gpu in gpus if gpu.capability >= _MIN_COMPUTE_CAPABILITY]:
        return usable
    raise NoGpuError(f"{gpus[0]} is older than sm_80" if gpus else "there is no GPU")


def open_gpu(cpu: _engine.Processor, index: int, kv_bits: int = 16) -> _engine.Gpu:
    """Open the GPU and run its self-check. Raises RuntimeError if either fails."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        cublas_path = load_nvidia_dynamic_lib("cublasLt").abs_path
    except DynamicLibNotFoundError:
        _log.warning(
            "cuBLASLt is missing, so bf16 prefill will be slower: pip install nvidia-cublas"
        )
        cublas_path = ""
    return _engine.Gpu(cpu, index, cublas_path, kv_bits)


def create_processor(thread_count: int, isa: str) -> _engine.Processor:
    """Start the engine's threads, and place them by NUMA node if they span several."""
    nodes = numa.assign_threads(thread_count)
    if nodes:
        _log.info("Engine threads by NUMA node: %s", {n.node_id: n.thread_count for n in nodes})
    return _engine.Processor(
        thread_count, isa, numa_nodes=[_engine.NumaNode(*node) for node in nodes]
    )


class Device:
    """The CPU, or the usable GPU at `gpu_index` modulo their count. Raises StartError."""

    def __init__(self, settings: Settings, gpu_index: int = 0) -> None:
        try:
            self.cpu = create_processor(
                settings.threads or resources.count_usable_cores(), settings.isa
            )
        except ValueError as error:
            raise StartError(str(error)) from None
        if not settings.isa:
            for warning in _engine.get_isa_warnings():
                _log.warning("%s", warning)
        self.gpus = _select_gpus(settings)
        self.gpu = self.gpus[gpu_index % len(self.gpus)] if self.gpus else None
        self.settings = settings
        try:
            self.handle = (
                open_gpu(self.cpu, self.gpu.index, settings.gpu_kv_bits) if self.gpu else self.cpu
            )
        except RuntimeError as error:
            raise StartError(
                f"cannot use {self.gpu}: {error}; use --device cpu to run without it"
            ) from None

    def __str__(self) -> str:
        return str(self.gpu or f"{self.cpu.threads} threads ({self.cpu.isa})")

    @property
    def isa_name(self) -> str:
        """The instruction set, which determines the exact bits of a result."""
        if not self.gpu:
            return self.cpu.isa
        return "sm{}{}".format(*self.gpu.capability) + "+kv8" * (self.settings.gpu_kv_bits == 8)

    def get_free_memory(self) -> int:
        return self.gpu.get_memory_info()[0] if self.gpu else resources.get_available_memory()

    def describe_health(self) -> str:
        if self.gpu:
            return self.gpu.describe_health()
        return f"cpu: {self.cpu.threads} threads, {self.cpu.isa}"


def _select_gpus(settings: Settings) -> list[GpuInfo]:
    try:
        return [] if settings.device == "cpu" else list_usable_gpus()
    except NoGpuError as error:
        if settings.device != "auto":
            raise StartError(f"--device cuda has no GPU to use: {error}") from None
        if str(error) != _NO_DRIVER_MESSAGE:
            _log.warning("Using the CPU: %s", error)
        return []


def _call_driver(function: str, *arguments: object) -> list[Any]:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise NoGpuError(f"{function} failed: {driver.cuGetErrorString(status)[1].decode()}")
    return list(results)
