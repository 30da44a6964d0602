// The subset of NVML that tiercel.models.devices calls. The second GPU has no ECC.
#include <cstdint>
#include <string_view>

namespace {

constexpr int kNotSupported = 3, kNotFound = 6;

struct Temperature {
  unsigned version;
  int sensor, degrees;
};

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
const char* nvmlErrorString(int) { return "Not Supported"; }
int nvmlDeviceGetTemperatureV(intptr_t, Temperature* temperature) {
  return temperature->degrees = 41, 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* device) {
  *device = std::string_view(uuid).back() - '0';
  return std::string_view(uuid).starts_with("GPU-00000000-0000-") ? 0 : kNotFound;
}

int nvmlDeviceGetTotalEccErrors(intptr_t device, int, int, unsigned long long* count) {
  *count = 0;
  return device == 0 ? 0 : kNotSupported;
}
}
