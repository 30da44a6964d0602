// The Backend for one GPU. It is built as a separate library, which backends/gpu.cpp loads.
#include <deque>
#include <mutex>
#include <stdexcept>

#include "backends/cuda/experts.h"
#include "backends/cuda/paged_attention.h"
#include "backends/cuda/recurrence.h"
#include "backends/cuda/sampler.h"
#include "backends/gpu.h"

namespace tiercel {
namespace {

using cuda::get_bucket_size;
using cuda::kRowThreads;
using cuda::pad_to_bucket;

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const std::string& cublas_path, const KvCacheConfig& config)
      : Backend(cuda::kMaxSampleRows, true),
        stream_(device),
        linear_layers_(stream_, cublas_path),
        experts_(stream_, linear_layers_),
        recurrence_(stream_, config.state_slot_size, config.state_slot_count),
        page_bytes_(config.get_page_bytes(cuda::get_kv_layer_bytes)),
        pages_(stream_.allocate<uint8_t>(config.page_count * page_bytes_)),
        sampler_(stream_) {
    for (const KvGroupSpec& group : config.groups)
      attention_.emplace_back(stream_, group.heads, pages_, page_bytes_, config.ropes);
  }
  ~CudaBackend() override { stream_.synchronize_noexcept(); }

  // Each model has its own stream, so the GPU interleaves models and the lock is per backend.
  void lock() override {
    stream_.set_device();
    mutex_.lock();
  }
  void unlock() override { mutex_.unlock(); }

  TensorView allocate(int rows, int width) override {
    // A slice at any offset must be followed by enough rows to pad it to its bucket size.
    const size_t stride = pad_width(width),
                 padding_rows = rows > max_logit_rows ? max_logit_rows : 0;
    return {stream_.allocate<float>((get_bucket_size(rows) + padding_rows) * stride),
            DType::kFloat32, rows, width, stride};
  }

  TensorView allocate_operand(int rows, int width) override {
    const size_t stride = pad_width(width);
    return {stream_.allocate<uint16_t>(get_bucket_size(rows) * stride), DType::kBFloat16, rows,
            width, stride};
  }

  void upload_weights(Linear& layer) override {
    if (layer.packed) linear_layers_.upload_weights(layer);
  }

  void upload_weights(Norm& norm, int width) override {
    norm.weight = stream_.copy_to_device(norm.weight, pad_width(width));
    norm.bias = stream_.copy_to_device(norm.bias, pad_width(width));
  }

  void upload_weights(EmbeddingTable& table) override {
    const size_t size = size_t(table.rows) * table.columns * get_element_size(table.type);
    table.data = stream_.copy_to_device(static_cast<const uint8_t*>(table.data), size);
    upload_weights(table.packed);
  }

  void upload_weights(FloatVector& vector) override {
    vector.values = stream_.copy_to_device(vector.values, pad_width(vector.size));
  }

  std::unique_ptr<PackedLora> pack_lora(const Linear& base,
                                        const LoraWeights& lora_weights) override {
    return linear_layers_.pack_lora(base, lora_weights);
  }

  void set_token_slots(int group, std::span<const TokenSlot> tokens) override {
    attention_[group].set_token_slots(tokens);
  }

  void embed(std::span<const EmbeddingLookup> lookups, TensorView out) override {
    for (const auto& [table, rows] : lookups) {
      std::vector<int32_t> row_indices;
      sampler_.append_tokens(rows, row_indices);
      const bool packed = table->is_packed();
      stream_.launch(cuda::get_embed_kernel(), {get_bucket_size(out.row_count)}, kRowThreads,
                     {stream_.stage<int32_t>(row_indices), sampler_.get_sampled_tokens(), *table,
                      packed ? cuda::get_weight_matrix(table->packed) : cuda::WeightMatrix{},
                      packed ? linear_layers_.get_rotation(table->packed) : cuda::Rotation{},
                      table != lookups[0].table, pad_to_bucket(out)},
                     packed ? cuda::get_rotation_shared_bytes(pad_width(table->columns)) : 0);
    }
  }

  void linear(TensorView in, const Norm* norm, const Linear& layer, Epilogue epilogue,
              TensorView out, std::span<const LoraRows> lora_rows) override {
    linear_layers_.multiply(in, norm, layer, epilogue, out, lora_rows);
  }

  ExpertOps& get_expert_ops() override { return experts_; }
  RecurrentOps& get_recurrent_ops() override { return recurrence_; }

  void add_normalized(TensorView in, const Norm& norm, TensorView sum) override {
    stream_.launch(cuda::get_normalize_kernel(), {get_bucket_size(in.row_count)}, kRowThreads,
                   {pad_to_bucket(in), in.column_count, norm, true, pad_to_bucket(sum)});
  }

  void transform_rows(const RowTransform& transform, TensorView rows) override {
    stream_.launch(cuda::get_transform_kernel(),
                   {get_bucket_size(rows.row_count), ceil_div(rows.column_count, kRowThreads)},
                   kRowThreads,
                   {transform.kind, transform.scalar.values, pad_to_bucket(transform.factors),
                    transform.factors.column_count > 1, transform.softcap, pad_to_bucket(rows),
                    rows.column_count});
  }

  void write_kv(const AttentionParams& layer, TensorView keys, TensorView values) override {
    attention_[layer.kv.group].write_kv(layer, keys, values);
  }

  void attend(const AttentionParams& layer, TensorView queries, TensorView out) override {
    attention_[layer.kv.group].attend(layer, queries, out);
  }

  void copy_page(int32_t source, int32_t destination) override {
    if (source != destination) stream_.copy(get_page(destination), get_page(source), page_bytes_);
  }

  void clear_page(int32_t page) override {
    stream_.copy(get_page(page), zero_page_.reserve<uint8_t>(page_bytes_, stream_.handle()),
                 page_bytes_);
  }

  void compact_rows(TensorView rows, std::span<const int> indices) override {
    const int width =
        ceil_div(rows.column_count * int(get_element_size(rows.dtype)), int(sizeof(float)));
    std::vector<cuda::RowRange> ranges;
    for (const int row : indices) ranges.push_back({row, 1});
    const cuda::MatrixView gathered = gather_rows(pad_to_bucket(rows), width, ranges);
    stream_.launch(cuda::get_gather_kernel(), {gathered.count}, kRowThreads,
                   {nullptr, gathered, width, pad_to_bucket(rows)});
  }

  void sample(TensorView logits, std::span<const SampleTask> tasks,
              std::span<Sample> out) override {
    sampler_.sample(logits, tasks, out);
  }

  void pool_rows(TensorView rows, const Norm& norm, std::span<const PoolTask> tasks) override {
    const int width = rows.column_count;
    std::vector<cuda::RowRange> ranges;
    for (const PoolTask& task : tasks) ranges.push_back({task.first, task.count});
    const cuda::MatrixView normalized =
        stream_.reserve_rows(normalized_, get_bucket_size(rows.row_count), width);
    stream_.launch(cuda::get_normalize_kernel(), {normalized.count}, kRowThreads,
                   {pad_to_bucket(rows), width, norm, false, normalized});
    stream_.download(
        gather_rows(normalized, width, ranges).data, tasks.size() * width * sizeof(float),
        [tasks = std::vector(tasks.begin(), tasks.end()), width](const uint8_t* bytes) {
          const auto* sums = reinterpret_cast<const float*>(bytes);
          for (const PoolTask& task : tasks) {
            for (int i = 0; i < width; ++i) task.sum[i] += *sums++;
          }
        });
  }

  void write_row(TensorView tensor, int row, std::span<const float> values) override {
    stream_.upload(tensor.slice_rows(row, 1).data, values.data(), values.size_bytes());
  }

  void read_row(TensorView tensor, int row, std::span<float> out) override {
    stream_.download(tensor.slice_rows(row, 1).data, out.size_bytes(), [out](const uint8_t* bytes) {
      std::memcpy(out.data(), bytes, out.size_bytes());
    });
  }

  void download_rows(TensorView from, TensorView host) override {
    const auto* bytes = static_cast<uint8_t*>(
        stream_.download_now(from.data, from.row_count * from.stride * sizeof(float)));
    for (int row = 0; row < from.row_count; ++row, bytes += from.stride * sizeof(float)) {
      std::memcpy(host.slice_rows(row, 1).data, bytes, from.column_count * sizeof(float));
    }
  }

  void upload_rows(TensorView host, TensorView to) override {
    std::vector<float> values(to.row_count * to.stride);
    for (int row = 0; row < to.row_count; ++row) {
      std::memcpy(&values[row * to.stride], host.slice_rows(row, 1).data,
                  to.column_count * sizeof(float));
    }
    stream_.upload(to.data, values.data(), values.size() * sizeof(float));
  }

  void run_repeatable(int row_count, const std::function<void()>& run_layers) override {
    if (host_backend) return run_layers();  // It computes between the launches.
    cuda::Stream::Shape shape{uint64_t(get_bucket_size(row_count))};
    for (const cuda::PagedAttention& attention : attention_) attention.append_shape(shape);
    recurrence_.append_shape(shape);
    stream_.launch_cached(std::move(shape), row_count, run_layers);
  }

  bool flush_and_poll() override { return stream_.flush_and_poll(); }
  void submit_step() override { stream_.submit(); }
  void wait_for_step() override { stream_.wait(); }

 private:
  uint8_t* get_page(int32_t page) const { return pages_ + page * page_bytes_; }

  cuda::MatrixView gather_rows(cuda::MatrixView in, int width,
                               std::span<const cuda::RowRange> ranges) {
    const cuda::MatrixView out =
        stream_.reserve_rows(gathered_, get_bucket_size(int(ranges.size())), width);
    stream_.launch(cuda::get_gather_kernel(), {out.count}, kRowThreads,
                   {stream_.stage(ranges), in, width, out});
    return out;
  }

  std::mutex mutex_;
  cuda::Stream stream_;
  cuda::LinearLayers linear_layers_;
  cuda::Experts experts_;
  cuda::Recurrence recurrence_;
  const size_t page_bytes_;
  uint8_t* const pages_;
  std::deque<cuda::PagedAttention> attention_;  // by cache group
  CudaSampler sampler_;
  cuda::ScratchBuffer gathered_, normalized_, zero_page_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Backend* tiercel_cuda_backend(
    int device, const std::string& cublas_path, const KvCacheConfig& config) {
  return new CudaBackend(device, cublas_path, config);
}
static_assert(std::is_same_v<decltype(tiercel_cuda_backend), Gpu::BackendFactory>);

}  // namespace tiercel
