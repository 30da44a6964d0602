// The subset of the CUDA driver API that tiercel.models.devices calls through cuda-python.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

namespace {

int get_environment_int(const char* name, int default_value) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : default_value;
}

thread_local CUcontext current_context = nullptr;

}  // namespace

CUresult cuInit(unsigned) {
  return get_environment_int("EMULATOR_GPU_COUNT", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDeviceGetCount(int* count) {
  return *count = get_environment_int("EMULATOR_GPU_COUNT", 1), CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current_context = context, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = "no CUDA-capable device is detected", CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::snprintf(name, size, "Emulated GPU"), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  return uuid->bytes[15] = char(device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int capability = get_environment_int("EMULATOR_CAPABILITY", 86);
  *value =
      attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = reinterpret_cast<CUcontext>(1), CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = size_t(get_environment_int("EMULATOR_FREE_MIB", 1200)) << 20, *total = size_t(4) << 30;
  return current_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
#define ENTRY(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  static const std::map<std::string, void*> entries = {
      ENTRY(cuInit),          ENTRY(cuDeviceGetCount),     ENTRY(cuDeviceGet),
      ENTRY(cuCtxSetCurrent), ENTRY(cuGetErrorString),     ENTRY(cuDeviceGetName),
      ENTRY(cuDeviceGetUuid), ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain),
      ENTRY(cuMemGetInfo)};
  *function = entries.contains(name) ? entries.at(name) : nullptr;
  return CUDA_SUCCESS;
}
