// Large bf16 matmuls through cuBLASLt.
#pragma once

#include <map>
#include <tuple>

#include "backends/cuda/stream.h"

namespace tiercel::cuda {

// The library is loaded at run time, so the build needs neither it nor its headers.
class Cublas {
 public:
  // Throws std::runtime_error.
  Cublas(const std::string& path, Stream&);
  ~Cublas();

  // out[token][0:rows] (+)= x[token] . weights[row], for bf16 [rows][width] and [tokens][width].
  void multiply(const uint16_t* weights, int rows, int width, const uint16_t* x, bool accumulate,
                MatrixView out);

 private:
  struct Library;
  struct Plan;
  struct Call;

  const Plan& get_plan(int rows, int width, MatrixView out);
  static void run_matmul(const Call&, cudaStream_t);

  Stream& stream_;
  const std::unique_ptr<const Library> library_;
  uint8_t* const workspace_;
  std::shared_ptr<void> handle_;
  std::map<std::tuple<int, int, int, size_t>, std::unique_ptr<Plan>> plans_;
};

}  // namespace tiercel::cuda
