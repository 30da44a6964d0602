// The division of a dense matmul into tasks, each of one tile and one block of tokens.
#pragma once

#include <algorithm>

#include "backends/cpu/processor.h"

namespace tiercel::cpu {

inline constexpr int kMaxBlockTokens = 96;

class MatmulPlan {
 public:
  struct Task {
    int tile_index, first_row, end_row;
  };

  MatmulPlan(const Processor& cpu, const Linear& layer, int token_count)
      : pool_(cpu.pool),
        tiles_(layer.packed + get_packed_offset(layer.format, 0, layer.columns)),
        tile_bytes_(get_tile_bytes(layer.format, layer.columns)),
        prefetch_bytes_(cpu.kernels.streaming_prefetch_bytes),
        tile_count_(ceil_div(layer.rows, kWeightTileRows)),
        token_count_(token_count),
        is_streaming_(token_count <= cpu.kernels.get_max_streaming_rows(layer.format)),
        is_token_major_(tile_count_ * tile_bytes_ <= kMaxCachedMatrixBytes &&
                        token_count >= kMinTokenMajorTokens * pool_.size()),
        block_tokens_(choose_block_tokens(cpu.kernels.matmul_row_multiple)),
        block_count_(ceil_div(token_count, block_tokens_)) {}

  int count_tasks() const { return tile_count_ * block_count_; }

  Task get_task(int task) const {
    const int first = (is_token_major_ ? task / tile_count_ : task % block_count_) * block_tokens_;
    return {is_token_major_ ? task % tile_count_ : task / block_count_, first,
            std::min(first + block_tokens_, token_count_)};
  }

  // Makes waiting threads prefetch their tiles of this matmul. With several blocks, arithmetic
  // hides the reads instead.
  void set_idle_prefetch(ThreadPool& pool) const {
    pool.set_idle_prefetch(block_count_ == 1 ? tiles_ : nullptr, tile_bytes_, tile_count_);
  }

  // Returns the weights that `thread` should prefetch while it runs `task`. With many threads, each
  // has few tiles. The tile after its last belongs to another thread, so it prefetches its first
  // tile of `next`, the matmul that is expected to follow.
  PrefetchRange get_prefetch_range(int task, int thread, const MatmulPlan& next) const {
    const int tile_index = get_task(task).tile_index;
    const uint8_t* tile = tiles_ + tile_index * tile_bytes_;
    if (is_streaming_) return {tile + prefetch_bytes_, tile_bytes_};
    if (is_token_major_) return {tile + tile_bytes_, tile_bytes_};
    const auto [begin, end] = pool_.get_task_range(count_tasks(), thread);
    if (task < begin || task >= end) return {tile + prefetch_bytes_, tile_bytes_};

    // The thread's tasks on this tile prefetch equal parts of its next tile.
    const int first_task = std::max(begin, tile_index * block_count_);
    const int end_task = std::min(end, (tile_index + 1) * block_count_);
    const PrefetchRange target = end_task < end ? PrefetchRange{tile + tile_bytes_, tile_bytes_}
                                                : next.get_first_tile(thread);
    // A kernel issues about one prefetch for each cache line of its own tile.
    const size_t size = std::min(tile_bytes_, target.size / (end_task - first_task));
    return {target.begin + (task - first_task) * size, size};
  }

 private:
  // If the matrix fits in each core's cache, and each thread has enough tokens to amortize reading
  // all of it, a thread keeps the same tokens for all tiles. Their activations then stay in its
  // cache too.
  static constexpr size_t kMaxCachedMatrixBytes = 1 << 20;
  static constexpr int kMinTokenMajorTokens = 48;

  // A task reads its tile in about the time that it multiplies this many tokens.
  static constexpr int kTaskOverheadTokens = 8;

  // Returns the block size with the shortest estimated duration, which is in units of one token
  // times one tile. The estimate adds half a block, for which the others wait for the last thread.
  int choose_block_tokens(int row_multiple) const {
    const int thread_count = pool_.size();
    if (is_token_major_) {
      const int block_count = ceil_div(token_count_, kMaxBlockTokens * thread_count) * thread_count;
      return ceil_div(token_count_, block_count * row_multiple) * row_multiple;
    }
    int best_tokens = 0;
    float best_duration = 0;
    for (int tokens = row_multiple; tokens <= kMaxBlockTokens; tokens += row_multiple) {
      const int block_count = ceil_div(token_count_, tokens);
      const int round_count = ceil_div(tile_count_ * block_count, thread_count);
      const float duration = float(round_count - 1) * float(token_count_) / float(block_count) +
                             float(round_count * kTaskOverheadTokens) +
                             1.5f * float(std::min(tokens, token_count_));
      if (best_tokens == 0 || duration < best_duration)
        best_tokens = tokens, best_duration = duration;
      if (block_count == 1) break;
    }
    return best_tokens;
  }

  PrefetchRange get_first_tile(int thread) const {
    const auto [begin, end] = pool_.get_task_range(count_tasks(), thread);
    if (begin == end) return {tiles_, 0};
    return {tiles_ + get_task(begin).tile_index * tile_bytes_, tile_bytes_};
  }

  const ThreadPool& pool_;
  const uint8_t* const tiles_;
  const size_t tile_bytes_, prefetch_bytes_;
  const int tile_count_, token_count_;
  const bool is_streaming_, is_token_major_;
  const int block_tokens_, block_count_;
};

}  // namespace tiercel::cpu
