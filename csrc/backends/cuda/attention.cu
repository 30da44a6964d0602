// Paged attention on tensor cores, with an online softmax in float32.
//
// It is batch-invariant: prefill, decode and draft verification run the same instructions on each
// page, pages are processed in position order, a masked key adds exactly zero, and segments start
// at fixed positions and are merged in order.
#include "backends/cuda/online_softmax.cuh"
#include "backends/cuda/page_formats.cuh"

namespace tiercel::cuda {
namespace {

DEVICE int get_window_start(int position, int window) {
  return window ? max(0, position + 1 - window) : 0;
}

// A window extends equally far on both sides of its token. In a decoder, `visible` ends it earlier.
DEVICE int get_window_end(int position, int visible, int window) {
  return window ? min(visible, position + window) : visible;
}

// Normalizes and stores part of one head's output: kRuns vectors of kCount columns, at a stride of
// eight columns.
template <int kCount, int kRuns>
DEVICE void store_result(const MatrixView& out, int row, int head, int head_size, int first_column,
                         FloatVector<kCount> (&numerators)[kRuns], float denominator) {
  const float inverse = approximate_reciprocal(denominator);
#pragma unroll
  for (int n = 0; n < kRuns * kCount; ++n) numerators[n / kCount][n % kCount] *= inverse;
  const int offset = head * head_size + first_column, column_count = head_size - first_column;
  if (head_size % kCount == 0) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (8 * run < column_count) store_values(out, row, offset + 8 * run, numerators[run]);
    }
    return;
  }
#pragma unroll
  for (int n = 0; n < kRuns * kCount; ++n) {
    const int run = n / kCount, column = 8 * run + n % kCount;
    if (column < column_count)
      store_values<1>(out, row, offset + column, {numerators[run][n % kCount]});
  }
}

// Streams a task's pages through a ring buffer in shared memory. Item 2i is the keys of page i, and
// item 2i+1 is this block's columns of its values. Warp 0 issues the copies between its matmuls.
template <class Pages>
class PageRing {
 public:
  DEVICE PageRing(const AttentionArgs& args, uint8_t* stages, Barrier* full, Barrier* empty,
                  const int32_t* pages, int page_count, int kv_head, int slice)
      : args_(args),
        stages_(stages),
        full_(full),
        empty_(empty),
        pages_(pages),
        page_count_(page_count),
        kv_head_(kv_head),
        value_offset_(kKeyBytes + slice * kSliceBytes),
        lane_page_(pages[min(get_lane_id(), page_count - 1)]) {}

  // Requests the first pages into L2, which is safe before the previous kernel has written them.
  DEVICE void prefetch() const {
    for (int index = 0; index < min(page_count_, kSegmentPages); ++index) {
      prefetch_to_l2(get_keys(index), Pages::kFormat.get_head_bytes());
    }
  }

  // Issues the copies whose stages are free once every warp has released `released_count` items.
  DEVICE void refill(int released_count) {
    const int end = min(2 * page_count_, released_count + (1 << args_.stage_shift));
#pragma unroll 1
    for (; issued_count_ < end; ++issued_count_) {
      const int item = issued_count_, stage = get_stage(item), index = item / 2;
      const uint8_t* source = get_keys(index) + (item % 2 ? value_offset_ : 0);

      wait_for_phase(empty_ + stage, get_parity(item) ^ 1);
      const int size = item % 2 ? kSliceBytes : kKeyBytes;
      start_copy(stages_ + stage * kKeyBytes, source, size, full_ + stage);
      commit_copies(full_ + stage, size);
      if (item % (2 * kWarpSize) == 2 * kWarpSize - 1) {
        lane_page_ = pages_[min(index + 1 + get_lane_id(), page_count_ - 1)];
      }
    }
  }

  DEVICE const uint8_t* acquire(int item) const {
    wait_for_phase(full_ + get_stage(item), get_parity(item));
    return stages_ + get_stage(item) * kKeyBytes;
  }

  DEVICE void release(int item) const {
    __syncwarp();
    if (get_lane_id() == 0) arrive_at(empty_ + get_stage(item));
  }

 private:
  static constexpr int kKeyBytes = Pages::kFormat.get_key_bytes(),
                       kSliceBytes = Pages::kFormat.get_slice_bytes();

  DEVICE int get_stage(int item) const { return item & ((1 << args_.stage_shift) - 1); }
  DEVICE int get_parity(int item) const { return item >> args_.stage_shift & 1; }
  DEVICE const uint8_t* get_keys(int index) const {
    return get_page_keys<Pages>(
        args_.layer, __shfl_sync(kFullWarpMask, lane_page_, index % kWarpSize), kv_head_);
  }

  const AttentionArgs& args_;
  uint8_t* const stages_;
  Barrier* const full_;
  Barrier* const empty_;
  const int32_t* const pages_;
  const int page_count_, kv_head_, value_offset_;
  int32_t lane_page_;  // the warp holds 32 entries of the page table
  int issued_count_ = 0;
};

// Stores the warp's `count` queries in tiles of kLines lines, starting at `first_line`.
// Lane i passes the QueryRow and head of query i % 16.
template <class Pages, int kLines, bool kAligned>
DEVICE void stage_queries(const AttentionArgs& args, const QueryRow& lane_row, int lane_head,
                          int first_line, int count, uint8_t* tiles) {
  using Loader = HeadLoader<Pages::kWidth, kAligned>;
  constexpr int kHeadsPerLoad = kWarpSize / Loader::kLanes,
                kBatch = kAligned ? 4 / Loader::kQuads : 1;
  const Loader loader(args.layer, args.query_norm);
  const auto [beta, interval] = args.position_scale;
  const float lane_factor = beta == 0 ? 1 : 1 + beta * log1pf(float(lane_row.position / interval));
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch * kHeadsPerLoad) {
    const auto get_query = [&](int n) {
      return first + n * kHeadsPerLoad + get_lane_id() / Loader::kLanes;
    };
    typename Loader::Operands operands[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int row = __shfl_sync(kFullWarpMask, lane_row.row, get_query(n));
      const int head = __shfl_sync(kFullWarpMask, lane_head, get_query(n));
      operands[n] = loader.load(args.queries[row] + head * args.layer.head_size, row);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      typename Loader::Head query;
      loader.compute(operands[n], __shfl_sync(kFullWarpMask, lane_factor, get_query(n)),
                     query.quads);
      Pages::store_query(query, first_line + get_query(n), kLines, tiles);
    }
  }
}

// Applies rotate_slice()'s butterflies in the same order to a row of mma results, if `is_enabled`.
// Every lane of the warp calls it.
template <int kPairs>
DEVICE void rotate_result(FloatVector<2> (&pairs)[kPairs], bool is_enabled) {
#pragma unroll
  for (FloatVector<2>& pair : pairs) {
    FloatVector<2> x = pair;
    apply_butterfly(x[0], x[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) x[i] = apply_lane_butterfly(apply_lane_butterfly(x[i], 1), 2);
    if (is_enabled) pair = x;
  }
  if (!is_enabled) return;
#pragma unroll
  for (int distance = 1; distance < kPairs; distance *= 2) {
#pragma unroll
    for (int n = 0; n < 2 * kPairs; ++n) {
      if (!(n / 2 & distance)) apply_butterfly(pairs[n / 2][n % 2], pairs[n / 2 | distance][n % 2]);
    }
  }
}

constexpr int count_resident_blocks(int width, bool is_large) {
  return is_large ? 1 : width <= (kHasWgmma ? 128 : 64) ? 3 : 2;
}

// A larger grid keeps memory busy without prefetching.
constexpr unsigned kMaxPrefetchingBlocks = 256;

template <class Pages, bool kLarge>
KERNEL(count_attention_warpgroups(Pages::kWidth, kLarge) * kWarpgroupThreads,
       count_resident_blocks(Pages::kWidth, kLarge))
compute_attention(ARGUMENTS(AttentionArgs) args) {
  constexpr int kWidth = Pages::kWidth, kQueries = get_max_task_queries(kWidth, kLarge),
                kColumns = get_block_columns(kWidth);
  constexpr int kTiles = Pages::kTiles;
  constexpr bool kQueriesInRegisters = !Pages::kFormat.is_int8 && kLarge && kWidth == kColumns;
  __shared__ Barrier full[kMaxStages], empty[kMaxStages];
  release_next_kernel();
  const KvLayer& layer = args.layer;
  const int head_index = blockIdx.x / (kWidth / kColumns), task_index = head_index / layer.kv_heads;
  if (task_index >= args.tasks->count) return;
  const AttentionTask task = args.tasks->items[task_index];
  const int first_page =
      max(task.first_page, get_window_start(task.min_position, args.window) / kPageSize);
  const int end_page = ceil_div(
      get_window_end(task.max_position, task.end_page * kPageSize, args.window), kPageSize);
  if (first_page >= end_page) return wait_for_previous_kernel();  // outside the window
  const int kv_head = head_index % layer.kv_heads;
  const int first_column = blockIdx.x % (kWidth / kColumns) * kColumns;
  const int lane = get_lane_id(), warp = get_uniform_warp(), page_count = end_page - first_page;
  const int warp_count = Pages::kIsAsync ? 4 * ceil_div(task.query_count, kWarpgroupRows)
                                         : ceil_div(task.query_count, 16);
  if (threadIdx.x < kMaxStages) {
    init_barrier(full + threadIdx.x, kCopyArrivals);
    init_barrier(empty + threadIdx.x, warp_count);
  }
  fence_async_proxy();
  __syncthreads();
  if (warp >= warp_count && kQueriesInRegisters) return;

  // Lane i holds the metadata of the warp's query i % 16. Lanes past the last query duplicate it.
  const int query_count = min(16, task.query_count - 16 * warp);
  const int query = task.first_query + min(16 * warp + lane % 16, task.query_count - 1);
  const QueryRow query_row = args.query_rows->items[query / args.queries_per_kv];
  const int head = kv_head * args.queries_per_kv + query % args.queries_per_kv;
  const auto broadcast_from_query = [&](int value, int index) {
    return __shfl_sync(kFullWarpMask, value, lane / 4 + 8 * index);
  };
  // To save registers, lanes below 16 hold the start of their query's window, and the others its
  // end.
  const int bound = lane < 16 ? get_window_start(query_row.position, args.window)
                              : get_window_end(query_row.position, query_row.visible, args.window);

  uint8_t* const query_tiles = get_dynamic_shared<uint8_t>();
  PageRing<Pages> ring(args, query_tiles + kQueries * kWidth * 2, full, empty,
                       args.pages->items + task.page_table + first_page, page_count, kv_head,
                       first_column / kColumns);
  if (!kLarge && warp == 0 && gridDim.x <= kMaxPrefetchingBlocks) ring.prefetch();
  wait_for_previous_kernel();
  if (warp == 0) ring.refill(0);
  if (has_aligned_heads(layer)) {
    stage_queries<Pages, kQueries, true>(args, query_row, head, 16 * warp, query_count,
                                         query_tiles);
  } else {
    stage_queries<Pages, kQueries, false>(args, query_row, head, 16 * warp, query_count,
                                          query_tiles);
  }
  uint4 queries[kQueriesInRegisters ? Pages::kSteps : 1] = {};
  if constexpr (kQueriesInRegisters) {
    __syncwarp();
#pragma unroll
    for (int step = 0; step < Pages::kSteps; ++step) {
      const uint8_t* tile = Pages::get_query_tile(query_tiles, kQueries, warp, step);
      if (query_count > 0) queries[step] = load_row_fragment(tile, step % 4 * 32);
    }
  } else {
    fence_async_proxy();
    __syncthreads();
    if (warp >= warp_count) return;
  }
  const auto get_softmax_scale = [&](int index) {
    const int line = 16 * warp + min(lane / 4 + 8 * index, query_count - 1);
    return args.softmax_scale * Pages::get_query_scale(query_tiles, line, kQueries);
  };

  float scores[8][4];
  OnlineSoftmax<kTiles> segment, merged;
  const auto multiply_keys = [&](const uint8_t* keys) {
    if constexpr (kQueriesInRegisters) {
      Pages::compute_scores(queries, keys, scores);
    } else {
      Pages::compute_scores(query_tiles, kQueries, warp, keys, scores);
    }
  };
  const auto run_matmuls = [&](auto issue) {
    if constexpr (Pages::kIsAsync) {
      segment.pin_numerators();
      begin_matmuls();
      issue();
      commit_matmuls();
      wait_for_matmuls<0>();
      segment.pin_numerators();
      pin_registers(scores);
    } else {
      issue();
    }
  };
  // One warpgroup may run a page ahead of the other, so that its softmax overlaps their matmuls.
  const int lag = warp_count > 4 && args.stage_shift > 1 ? 2 : 0;
  const auto release_item = [&](int item) {
    ring.release(item);
    if (warp == 0) ring.refill(item + 1 - lag);
  };

  const uint8_t* const first_keys = ring.acquire(0);
  run_matmuls([&] { multiply_keys(first_keys); });
  release_item(0);
#pragma unroll 1
  for (int index = 0; index < page_count; ++index) {
    const int page = first_page + index;
    if (__any_sync(kFullWarpMask,
                   lane < 16 ? page * kPageSize < bound : (page + 1) * kPageSize > bound)) {
      const int begins[] = {broadcast_from_query(bound, 0), broadcast_from_query(bound, 1)};
      const int ends[] = {broadcast_from_query(bound, 2), broadcast_from_query(bound, 3)};
#pragma unroll
      for (int n = 0; n < 32; ++n) {
        const int position = page * kPageSize + n / 4 * 8 + lane % 4 * 2 + n % 2, i = n / 2 % 2;
        if (position < begins[i] || position >= ends[i]) scores[n / 4][n % 4] = -INFINITY;
      }
    }
    uint4 probabilities[4];
    segment.add_scores(scores, {get_softmax_scale(0), get_softmax_scale(1)}, probabilities);

    const uint8_t* const values = ring.acquire(2 * index + 1);
    const auto multiply_values = [&] {
      Pages::add_values(probabilities, values, segment.numerators);
    };
    if (index + 1 == page_count) {
      run_matmuls(multiply_values);
      break;
    }
    // Asynchronous matmuls take the next keys together with the values, except for the widest
    // pages, which may have a single stage.
    constexpr bool kIsPaired = Pages::kIsAsync && kWidth < kMaxHeadSize;
    if constexpr (!kIsPaired) run_matmuls(multiply_values), release_item(2 * index + 1);
    const uint8_t* const keys = ring.acquire(2 * index + 2);
    run_matmuls([&] {
      if constexpr (kIsPaired) multiply_values();
      multiply_keys(keys);
    });
    if constexpr (kIsPaired) ring.release(2 * index + 1);
    release_item(2 * index + 2);
    if (kLarge && (page + 1) % kSegmentPages == 0) {
      segment.end_segment();
      merged.merge(segment);
      segment = {};
    }
  }
  segment.end_segment();
  if (kLarge) merged.merge(segment);

  // A task that writes partial results has one segment, and merging one segment into the initial
  // state is exact.
  const OnlineSoftmax<kTiles>& result = kLarge ? merged : segment;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const int row = broadcast_from_query(query_row.row, i),
              query_head = broadcast_from_query(head, i);
    const int first_partial = broadcast_from_query(query_row.first_partial, i);
    const float max_score = i ? result.max_scores[1] : result.max_scores[0];
    const float denominator = i ? result.denominators[1] : result.denominators[0];
    FloatVector<2> pairs[8 * kTiles];
#pragma unroll
    for (int n = 0; n < 8 * kTiles; ++n) {
      const float (&sums)[4] = result.numerators[n / 8][n % 8];
      pairs[n] = {{i ? sums[2] : sums[0], i ? sums[3] : sums[1]}};
    }
    if constexpr (Pages::kFormat.is_int8) rotate_result(pairs, first_partial < 0);
    if (lane / 4 + 8 * i >= query_count) continue;
    const int column = first_column + lane % 4 * 2;
    if (first_partial < 0) {
      store_result(args.out, row, query_head, layer.head_size, column, pairs,
                   add_sink(denominator, max_score, args.sinks, query_head));
      continue;
    }
    const size_t partial = first_partial + first_page / kSegmentPages;
    float* const out =
        args.partials +
        (partial * layer.kv_heads * args.queries_per_kv + query_head) * get_partial_floats(kWidth);
#pragma unroll
    for (int n = 0; n < 8 * kTiles; ++n) access_as<FloatVector<2>>(out + column + 8 * n) = pairs[n];
    if (column == 0) access_as<float2>(out + kWidth) = {max_score, denominator};
  }
}

KERNEL(kAttentionThreads, 1) merge_segments(ARGUMENTS(MergeArgs) args) {
  release_next_kernel();
  const int index = 4 * (blockIdx.y * kAttentionThreads + threadIdx.x);
  // Every lane takes part in the rotation, so those past the last head repeat it.
  const int width = args.format.width, head = min(index / width, args.query_heads - 1),
            column = index % width;
  if (blockIdx.x >= args.query_rows->count) return;
  const QueryRow row = args.query_rows->items[blockIdx.x];
  const int stride = args.query_heads * get_partial_floats(width);  // `partials` is under 2 GiB.
  const float* const partials =
      args.partials + row.first_partial * stride + head * get_partial_floats(width);
  const int end = ceil_div(get_window_end(row.position, row.visible, args.window), kSegmentTokens);
  wait_for_previous_kernel();
  FloatVector<4> sums[1] = {};
  float max_score = kInitialMaxScore, denominator = 0;
  constexpr int kBatch = 8;  // segments whose loads are in flight together
  for (int first = get_window_start(row.position, args.window) / kSegmentTokens; first < end;
       first += kBatch) {
    // Segments past the end are merged as empty ones. If a branch skipped them instead, the
    // compiler would move each load behind that branch, and the loads would run one at a time.
    FloatVector<4> numerators[kBatch] = {};
    float2 max_and_denominator[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      max_and_denominator[n] = {kInitialMaxScore, 0};
      if (first + n >= end) continue;
      const float* partial = partials + (first + n) * stride;
      numerators[n] = access_as<const FloatVector<4>>(partial + column);
      max_and_denominator[n] = access_as<const float2>(partial + width);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const SegmentMerge merge(max_score, max_and_denominator[n].x);
      merge.add(denominator, max_and_denominator[n].y);
#pragma unroll
      for (int i = 0; i < 4; ++i) merge.add(sums[0][i], numerators[n][i]);
    }
  }
  if (args.format.is_int8) rotate_slice(sums[0], count_head_lanes(width));
  if (index / width >= args.query_heads) return;
  store_result(args.out, row.row, head, args.head_size, column, sums,
               add_sink(denominator, max_score, args.sinks, head));
}

}  // namespace

Kernel<AttentionArgs> get_attention_kernel(KvFormat format, bool is_large) {
  return dispatch_format(format, [&](auto pages) {
    return is_large ? make_kernel(compute_attention<decltype(pages), true>)
                    : make_kernel(compute_attention<decltype(pages), false>);
  });
}

Kernel<MergeArgs> get_merge_kernel() { return make_kernel(merge_segments); }

}  // namespace tiercel::cuda
