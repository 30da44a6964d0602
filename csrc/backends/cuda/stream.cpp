#include "backends/cuda/stream.h"

#include <string_view>

namespace tiercel::cuda {
namespace {

constexpr size_t kMaxListCount = 1 << 12;
constexpr size_t kMaxGraphCount = 512;

}  // namespace

Stream::Stream(int device) : device_(device) {
  set_device();
  const auto query_attribute = [&](int& value, cudaDeviceAttr attribute) {
    check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "to query a device attribute");
  };
  query_attribute(sm_count_, cudaDevAttrMultiProcessorCount);
  query_attribute(max_shared_bytes_, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  cudaStream_t stream;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "to create a stream");
  stream_.reset(stream);
  for (Step& step : steps_) {
    cudaEvent_t event;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "to create an event");
    step.done.reset(event);
  }
  list_headers_ = allocate<DeviceList<uint8_t>>(kMaxListCount);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, get_wgmma_probe()), "to load a kernel");
  has_wgmma_ = attributes.maxThreadsPerBlock == kWarpgroupThreads;
}

void Stream::synchronize_noexcept() const noexcept {
  // Any thread may destroy a model. Without cudaSetDevice, it would create a context on device 0.
  if (cudaSetDevice(device_) == cudaSuccess) static_cast<void>(cudaStreamSynchronize(handle()));
}

void Stream::set_device() const { check_cuda(cudaSetDevice(device_), "to set the device"); }

size_t Stream::ProgramHash::operator()(const Program& program) const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(program.data()), program.size() * sizeof program[0]});
}

const void* Stream::stage(const void* items, size_t count, size_t item_size) {
  if (lists_.size() == kMaxListCount)
    throw std::length_error("a step staged more than " + std::to_string(kMaxListCount) + " lists");
  staged_.resize(align_size(staged_.size()));
  lists_.emplace_back(staged_.size(), count);
  const auto* bytes = static_cast<const uint8_t*>(items);
  staged_.insert(staged_.end(), bytes, bytes + count * item_size);
  return list_headers_ + lists_.size() - 1;
}

void Stream::upload_lists() {
  if (std::exchange(uploaded_list_count_, lists_.size()) == lists_.size()) return;
  uint8_t* items = items_.reserve<uint8_t>(staged_.size(), handle());
  std::vector<DeviceList<uint8_t>> headers;
  for (const auto& [offset, count] : lists_) headers.push_back({items + offset, count});
  const auto upload_bytes = [&](void* device, std::span<const std::byte> bytes) {
    uint8_t* pinned = get_current_step().transfers.allocate(bytes.size());
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(pinned));
    check_cuda(cudaMemcpyAsync(device, pinned, bytes.size(), cudaMemcpyHostToDevice, handle()),
               "to upload a step's inputs");
  };
  upload_bytes(items, std::as_bytes(std::span(staged_)));
  upload_bytes(list_headers_, std::as_bytes(std::span(headers)));
}

void Stream::launch_kernel(const Launch& launch, const void* args, bool after_kernel) {
  const auto [kernel_entry, first_use] = supports_pdl_.try_emplace(launch.kernel);
  if (first_use) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, launch.kernel), "to load a kernel");
    check_cuda(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    max_shared_bytes_ - int(attributes.sharedSizeBytes)),
               "to configure a kernel's shared memory");
    // Kernels can share an SM only if they use the same shared memory carveout.
    check_cuda(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "to configure a kernel's shared memory");
    kernel_entry->second = attributes.ptxVersion >= 90;
  }
  if (launch.shared_bytes > get_max_dynamic_shared_bytes()) {
    throw std::length_error(
        "rotating a layer's input needs " + std::to_string(launch.shared_bytes) +
        " bytes of shared memory, but this GPU has " +
        std::to_string(get_max_dynamic_shared_bytes()) + "; use --precision bf16");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned attribute_count = 0;
  if (after_kernel && kernel_entry->second) {
    attributes[attribute_count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[attribute_count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.grid.cluster_size > 1) {
    attributes[attribute_count].id = cudaLaunchAttributeClusterDimension;
    attributes[attribute_count++].val.clusterDim = {unsigned(launch.grid.cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(launch.grid.x, launch.grid.y),
                                  .blockDim = dim3(launch.threads),
                                  .dynamicSmemBytes = size_t(launch.shared_bytes),
                                  .stream = handle(),
                                  .attrs = attributes,
                                  .numAttrs = attribute_count};
  void* arguments[] = {const_cast<void*>(args)};
  check_cuda(cudaLaunchKernelExC(&config, launch.kernel, arguments), "to launch a kernel");
}

void Stream::launch_cached(Shape shape, int row_count, const std::function<void()>& record) {
  const size_t first_word = program_.size(), first_list = lists_.size();
  shape.push_back(first_list);
  auto entry = subprograms_.find(shape);
  if (entry == subprograms_.end()) {
    const uint64_t flush_count = flush_count_;
    record();
    if (flush_count_ != flush_count) return;  // The first use of a layer may upload a table.
    Subprogram subprogram{{program_.begin() + first_word, program_.end()},
                          lists_.size() - first_list};
    entry = subprograms_.emplace(std::move(shape), std::move(subprogram)).first;
    program_.resize(first_word);
  }
  while (lists_.size() < first_list + entry->second.list_count) stage_count(row_count);
  const Program* program = &entry->second.program;
  record_launch({nullptr, nullptr, {0}, 0, 0, 0}, program);
}

// Returns whether the last launch was a kernel.
bool Stream::run_program(const Program& program, bool after_kernel) {
  for (const uint64_t* next = program.data(); next != program.data() + program.size();) {
    Launch launch{};
    std::memcpy(static_cast<void*>(&launch), next, sizeof launch);
    const uint64_t* args = next + sizeof launch / 8;
    if (launch.kernel) {
      launch_kernel(launch, args, std::exchange(after_kernel, true));
    } else if (launch.call) {
      launch.call(args, handle());
      after_kernel = false;
    } else {
      after_kernel = run_program(*reinterpret_cast<const Program*>(*args), after_kernel);
    }
    next = args + launch.size;
  }
  return after_kernel;
}

void Stream::flush() {
  ++flush_count_;
  if (program_.empty()) return;
  upload_lists();
  if (graphs_.size() == kMaxGraphCount) graphs_.clear();  // CUDA defers freeing a running graph.
  const auto [iterator, is_new] = graphs_.try_emplace(program_);
  program_.clear();
  auto& [program, graph] = *iterator;
  if (is_new) return void(run_program(program));
  if (!graph) {
    cudaGraph_t captured;
    cudaGraphExec_t executable;
    const std::lock_guard guard(capture_mutex);
    check_cuda(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeThreadLocal),
               "to begin graph capture");
    run_program(program);
    check_cuda(cudaStreamEndCapture(handle(), &captured), "to end graph capture");
    const UniqueHandle<cudaGraph_t, cudaGraphDestroy> owner(captured);
    check_cuda(cudaGraphInstantiateWithFlags(&executable, captured, 0), "to instantiate a graph");
    graph.reset(executable);
  }
  check_cuda(cudaGraphLaunch(graph.get(), handle()), "to launch a graph");
}

void Stream::upload(void* device, const void* host, size_t size) {
  flush();
  check_cuda(cudaMemcpyAsync(device, host, size, cudaMemcpyHostToDevice, handle()), "to upload");
}

void Stream::copy(void* to, const void* from, size_t size) {
  flush();
  check_cuda(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, handle()), "to copy");
}

void Stream::download(const void* device, size_t size, DownloadCallback callback) {
  flush();
  Step& step = get_current_step();
  uint8_t* host = step.transfers.allocate(size);
  check_cuda(cudaMemcpyAsync(host, device, size, cudaMemcpyDeviceToHost, handle()), "to download");
  step.downloads.emplace_back(host, std::move(callback));
}

void* Stream::download_now(const void* device, size_t size) {
  flush();
  immediate_downloads_.reset();
  uint8_t* host = immediate_downloads_.allocate(size);
  check_cuda(cudaMemcpyAsync(host, device, size, cudaMemcpyDeviceToHost, handle()), "to download");
  check_cuda(cudaStreamSynchronize(handle()), "during a step");
  return host;
}

bool Stream::flush_and_poll() {
  flush();
  const cudaError_t status = cudaStreamQuery(handle());
  if (status != cudaErrorNotReady) check_cuda(status, "during a step");
  return status == cudaErrorNotReady;
}

void Stream::submit() {
  flush();
  // A graph's key may point to a subprogram.
  if (subprograms_.size() >= kMaxGraphCount) subprograms_.clear(), graphs_.clear();
  staged_.clear();
  lists_.clear();
  uploaded_list_count_ = 0;
  check_cuda(cudaEventRecord(steps_[submitted_step_count_++ % 2].done.get(), handle()),
             "to record an event");
}

void Stream::wait() {
  Step& step = steps_[awaited_step_count_++ % 2];
  check_cuda(cudaEventSynchronize(step.done.get()), "during a step");
  for (const auto& [bytes, callback] : step.downloads) callback(bytes);
  step.downloads.clear();
  step.transfers.reset();
}

}  // namespace tiercel::cuda
