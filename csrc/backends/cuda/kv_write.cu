// Writes keys and values to the KV cache, and computes the RoPE cos/sin table.
#include "backends/cuda/page_formats.cuh"

namespace tiercel::cuda {
namespace {

KERNEL(kAttentionThreads, 1) compute_cos_sin(ARGUMENTS(CosSinArgs) args) {
  synchronize_with_previous_kernel();
  if (blockIdx.x >= args.slots->count) return;
  const KvSlot& slot = args.slots->items[blockIdx.x];
  float* out = args.cos_sin[blockIdx.x];
  for (int i = threadIdx.x; i < args.width; i += kAttentionThreads) {
    float sine = 0, cosine = 1;
    if (i < 2 * args.pairs) {
      const int pair = i % args.pairs;
      const int offset = args.axes ? slot.rope_offsets[args.axes[pair]] : 0;
      sincosf(float(slot.position + offset) * args.frequencies[pair], &sine, &cosine);
      cosine *= args.magnitude, sine *= i < args.pairs ? -args.magnitude : args.magnitude;
    }
    out[i] = cosine, out[args.width + i] = sine;
  }
}

template <class Pages, bool kAligned>
DEVICE void write_head(const WriteKvArgs& args) {
  using Loader = HeadLoader<Pages::kWidth, kAligned>;
  const KvLayer& layer = args.layer;
  const Loader loader(layer, args.key_norm);
  const int row = blockIdx.x;
  const int kv_head = (blockIdx.y * kAttentionThreads + threadIdx.x) / Loader::kLanes;
  const int column = min(kv_head, layer.kv_heads - 1) * layer.head_size;
  const KvSlot slot = args.slots->items[row];
  wait_for_previous_kernel();
  const auto operands = loader.load(args.keys[row] + column, row);
  typename Loader::Head keys, values;
#pragma unroll
  for (int n = 0; n < Loader::kQuads; ++n)
    values[n] = loader.load_quad(args.values[row] + column, n);
  loader.compute(operands, 1, keys.quads);
  const float value_factor = args.has_value_norm ? loader.compute_inverse_rms(values.quads) : 1;
#pragma unroll
  for (int i = 0; i < 4 * Loader::kQuads; ++i) values[i / 4][i % 4] *= value_factor;
  Pages::store_token(
      keys, values, slot.position % kPageSize,
      kv_head < layer.kv_heads ? get_page_keys<Pages>(layer, slot.page, kv_head) : nullptr);
}

template <class Pages>
KERNEL(kAttentionThreads, 1)
write_kv(ARGUMENTS(WriteKvArgs) args) {
  release_next_kernel();
  if (blockIdx.x >= args.slots->count) return;
  has_aligned_heads(args.layer) ? write_head<Pages, true>(args) : write_head<Pages, false>(args);
}

}  // namespace

Kernel<CosSinArgs> get_cos_sin_kernel() { return make_kernel(compute_cos_sin); }

Kernel<WriteKvArgs> get_write_kv_kernel(KvFormat format) {
  return dispatch_format(format, [](auto pages) { return make_kernel(write_kv<decltype(pages)>); });
}

}  // namespace tiercel::cuda
