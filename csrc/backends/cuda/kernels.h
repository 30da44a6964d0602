// The host's interface to the GPU kernels. Each kernel takes one argument struct.
//
// A CUDA graph is reused only if a step's launches are identical for every batch size in a bucket.
// Data that varies between steps is therefore passed in a DeviceList, and a grid may have more
// blocks than its list has items.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/kv_format.h"
#include "backends/cuda/matrix_view.h"
#include "backends/hartley.h"
#include "backends/op_params.h"

namespace tiercel::cuda {

inline constexpr int kWarpSize = 32;

template <class Args>
struct Kernel {
  const void* function;
};

// An array that the host staged for the current step. The header and items are in device memory.
template <class T>
struct DeviceList {
  const T* items;
  int64_t count;
};

// Returns `rows` rounded up to a batch size for which a graph is captured.
constexpr int get_bucket_size(int rows) {
  int unit = 1;
  while (unit < (rows <= 16 ? rows : 16) || 16 * unit < rows) unit *= 2;
  return ceil_div(rows, unit) * unit;
}

// Returns `tensor` as a kernel argument that includes the padding rows of its bucket.
inline MatrixView pad_to_bucket(const TensorView& tensor) {
  return to_matrix_view(tensor.slice_rows(0, get_bucket_size(tensor.row_count)));
}

// ---- Swizzled tiles
//
// Tensor cores read their operands from shared memory in lines of 128 bytes. The 16-byte chunks of
// a line are permuted by the line's index, so that one column of eight lines covers every bank.
// Weights, quantized activations and fp16 KV pages have that layout in global memory too, so a tile
// is loaded with one contiguous copy.

inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;  // the alignment of a tile in shared memory
inline constexpr int kTileBytes = kWeightTileRows * kLineBytes;
static_assert(kPageSize == kWeightTileRows, "a tile of keys or values has one line per token");

constexpr int get_swizzled_offset(int line, int byte) {
  return line * kLineBytes + (byte ^ (line & 7) << 4);
}

// ---- Matrices

// A strip is the 16 weight rows that one warp multiplies: eight from the first half of a tile, and
// the eight at row + 32. One thread therefore accumulates a gate row and its up row.
inline constexpr int kStripRows = 16;
static_assert(kWeightTileRows == 4 * kStripRows);

constexpr bool is_4bit(WeightFormat format) {
  return is_q4(format) || format == WeightFormat::kFp4;
}

// The columns in one depth step of a bf16 or 4-bit matrix.
inline constexpr int kStepColumns = 2 * kQ4GroupSize;
static_assert(kWidthAlignment % kStepColumns == 0);

// A weight matrix in device memory. `rows` and `width` are padded. The layout of `values` is
//   bf16  [rows][width]
//   q8    int8 [rows / 64][width / 128][64 swizzled lines], in the order of get_line_row()
//   q4    [strip][width / 64]: nibbles [kWarpSize][16], then group scales and offsets [8][8]
//   fp4   as q4, with four group scales for each row instead
struct WeightMatrix {
  uint8_t* values;
  float* scales;         // [rows]; unused for bf16
  float* offset_scales;  // [rows]; multiplies the group offsets of unrotated q4
  int rows, width;
  WeightFormat format;
};

// Returns the row of a q8 tile that is stored in `line`. This order makes a strip 16 consecutive
// lines, and gives a thread of the tiled matmul four consecutive rows.
constexpr int get_line_row(int line) {
  return (line & 8) << 2 | (line & 32) >> 1 | (line & 6) << 1 | (line & 16) >> 3 | (line & 1);
}
constexpr int get_row_line(int row) {
  return (row & 32) >> 2 | (row & 16) << 1 | (row & 12) >> 1 | (row & 2) << 3 | (row & 1);
}

// Returns the number of depth steps, of one line each, in a row of `width` int8 values.
constexpr int count_depth_steps(int width) { return ceil_div(width, kLineBytes); }

constexpr size_t get_tile_offset(const WeightMatrix& matrix, int tile, int step) {
  return (size_t(tile) * count_depth_steps(matrix.width) + step) * kTileBytes;
}

// Returns the size of one depth step of a 4-bit or bf16 strip.
constexpr size_t get_strip_step_bytes(WeightFormat format) {
  return is_4bit(format) ? 576 : kStripRows * kStepColumns * 2;
}

// Grid: (64-column steps, tiles). A block has four warps.
struct RepackArgs {
  const uint8_t* tiles;  // in the CPU's packed layout, starting at `first_tile`
  size_t tile_bytes;
  int first_tile;
  WeightMatrix matrix;
};
Kernel<RepackArgs> get_repack_kernel();

// out = epilogue(matmul + bias + addend + shifts)
struct EpilogueArgs {
  const float* bias;    // [rows] or null
  const float* shifts;  // [tokens] or null
  MatrixView addend;    // the LoRA output, or empty
  Epilogue epilogue;
  MatrixView out;
};

// The input of a q8 or rotated q4 matmul. Token t's line of depth step s is line t of a swizzled
// array that starts at values + s * step_lines * kLineBytes.
struct QuantizedRows {
  uint8_t* values;
  float* scales;  // [token_count]
  int token_count, step_lines;

  // Returns the address of `column` + `column_offset`. The offset is a multiple of kLineBytes, so
  // addresses that differ only in it share their swizzle computation.
  constexpr uint8_t* get_address(int token, int column, int column_offset) const {
    return values + size_t(column & -kLineBytes) * step_lines +
           get_swizzled_offset(token, column & (kLineBytes - 1)) +
           size_t(column_offset) * step_lines;
  }
};

inline constexpr int kStreamingWarps = 8;
inline constexpr int kMaxStreamingTokens = 32;
inline constexpr int kMaxStages = 8;

// A q8 matmul of up to kMaxStreamingTokens tokens. Each block takes every gridDim.x-th group of
// `strip_count` strips, and each of its warps has `stage_count` stages of shared memory.
struct StreamingMatmulArgs {
  WeightMatrix matrix;
  QuantizedRows input;
  EpilogueArgs epilogue_args;
  int stage_count;
};
Kernel<StreamingMatmulArgs> get_streaming_matmul_kernel(int strip_count, int token_count);

constexpr int get_streaming_stage_bytes(int strip_count, int token_count) {
  return (strip_count * kStripRows + token_count) * kLineBytes;
}

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr int kWarpgroupRows = 64;  // the tokens or queries that one warpgroup multiplies
inline constexpr int kTiledBlockSize =
    2 * kWarpgroupRows;  // the most tokens, and the fewest rows, of a block
inline constexpr int kConsumerWarps = 2 * kWarpgroupThreads / kWarpSize;
inline constexpr int kTiledThreads = 3 * kWarpgroupThreads;  // two multiply, and one loads

// A q8 matmul of any number of tokens. Each block takes every gridDim.x-th work item, which is one
// of `split_count` ranges of the depth for `block_tokens` tokens and `block_rows` rows.
struct TiledMatmulArgs {
  WeightMatrix matrix;
  QuantizedRows input;
  EpilogueArgs epilogue_args;
  int block_tokens;       // 64 or 128
  int token_block_count;  // a multiple of cluster_size
  int split_count, stage_count;
  int cluster_size;       // blocks that load each weight once for all
  int32_t* partial_sums;  // [output block][split][128 * block_rows], if split_count > 1
  int* arrival_counts;    // [output block][8 warps]; zero between launches
};
Kernel<TiledMatmulArgs> get_tiled_matmul_kernel(int block_rows);

// A kernel that is never launched. Its launch bound is kWarpgroupThreads in code for sm_90a alone,
// which the runtime cannot otherwise tell from sm_90.
const void* get_wgmma_probe();

// The input of a bf16 or 4-bit matmul: `quantized` for rotated weights, otherwise `prepared` if it
// is set, otherwise `direct`. An RMS norm is applied to `direct` if a norm weight is set.
struct MatmulInput {
  const uint16_t* prepared;  // bf16 [tokens][width]
  MatrixView direct;
  const float* norm_weight;
  float epsilon;
  QuantizedRows quantized = {};
};

inline constexpr int kMatmulThreads = 256;
inline constexpr int kTileTokens = 8;
inline constexpr int kMaxTokenTiles = 4;

// Grid: (blocks of `tiles` * kTileTokens tokens, strips).
struct MatmulArgs {
  WeightMatrix matrix;
  MatmulInput input;
  EpilogueArgs epilogue_args;
};
Kernel<MatmulArgs> get_matmul_kernel(WeightFormat, int tiles);
Kernel<MatmulArgs> get_direct_matmul_kernel();  // bf16, one tile

inline constexpr int kBatchedThreads = 128, kBatchedTokens = 64;

// Returns the weight rows of one block.
constexpr int get_batched_rows(WeightFormat format) { return is_4bit(format) ? 128 : 64; }

// For large batches; bit-identical to get_matmul_kernel(). Grid: (token blocks, row blocks).
Kernel<MatmulArgs> get_batched_matmul_kernel(WeightFormat);

// Up to kMaxTokenTiles * kTileTokens consecutive tokens that use one LoRA adapter. The matrices are
// empty for tokens without an adapter.
struct LoraChunk {
  WeightMatrix lora_a, lora_b;
  int first, count;
};

// out = lora_a * prepared input (shrink), or lora_b * direct input (expand).
// Grid: (chunks, strips).
struct LoraArgs {
  const DeviceList<LoraChunk>* chunks;
  MatmulInput input;
  MatrixView out;
};
Kernel<LoraArgs> get_lora_kernel(bool expand);

// Applies the epilogue to the output of cuBLASLt. Grid: (tokens, blocks of 2 * kRowThreads rows).
struct EpilogueKernelArgs {
  MatrixView accumulators;
  int rows;
  EpilogueArgs epilogue_args;
};
Kernel<EpilogueKernelArgs> get_epilogue_kernel();

// ---- Row-wise kernels, which use one block per token

inline constexpr int kRowThreads = 512;

// The parameters of the transform that cpu::Rotation defines.
struct Rotation {
  const float* prescale;  // [width]
  // [odd factor of width][2]: for each phase, the Hartley transform's cosine and the negated sine
  // of the opposite phase, both over sqrt(width).
  const float* twiddles;
};

inline constexpr int kRotationChunk = 8;  // consecutive elements that a thread loads

// The thread count determines the summation order, so it must depend only on the width.
constexpr int count_rotation_threads(int width) {
  return std::min(kRowThreads / kWarpSize, ceil_div(width, kRotationChunk * kWarpSize)) * kWarpSize;
}

// Returns the shared memory index of element `index` of a row. The padding avoids bank conflicts.
constexpr int get_skewed_index(int index) { return index + (index >> 7 << 3); }

// Returns the shared memory needed to rotate a row: the row, followed by the twiddle factors.
constexpr size_t get_rotation_shared_bytes(int width) {
  return (get_skewed_index(width) + 2 * count_rotation_slices(width)) * sizeof(float);
}

// Normalizes, rotates and rounds a matmul's input.
struct PrepareInputArgs {
  MatrixView in;
  int columns;
  Norm norm;            // skipped if its weight is null
  Rotation rotation;    // unused by get_convert_kernel()
  const float* common;  // if set, its dot product with each row is written to `shifts`
  float* shifts;
  uint16_t* out;            // bf16 [rows][pad_width(columns)]; only for get_convert_kernel()
  QuantizedRows quantized;  // unused by get_convert_kernel()
  const int32_t* column_order = nullptr;  // only for get_convert_kernel(); see Linear
};
Kernel<PrepareInputArgs> get_convert_kernel();
Kernel<PrepareInputArgs> get_rotate_kernel(const PrepareInputArgs&);

// Returns whether the rotation needs more than an RMS norm of a row without padding.
constexpr bool needs_general_rotation(const PrepareInputArgs& args) {
  return args.columns % kWidthAlignment || args.common || args.norm.bias || args.norm.in_place;
}

// A replacement for get_rotate_kernel() whose blocks each take every gridDim.x-th row.
struct FixedWidthRotation {
  Kernel<PrepareInputArgs> kernel;  // its function is null if no kernel fits the arguments
  int resident_block_count;         // per multiprocessor
  size_t shared_bytes;
};
FixedWidthRotation find_fixed_width_rotation(const PrepareInputArgs&);

struct NormalizeArgs {
  MatrixView in;
  int columns;
  Norm norm;
  bool accumulate;
  MatrixView out;
};
Kernel<NormalizeArgs> get_normalize_kernel();

// A RowTransform. Grid: (tokens, blocks of kRowThreads columns).
struct TransformArgs {
  RowTransform::Kind kind;
  const float* scalar;
  MatrixView factors;
  int factor_stride;  // between columns; 0 if a row has one factor
  float softcap;
  MatrixView rows;
  int columns;
};
Kernel<TransformArgs> get_transform_kernel();

struct EmbedArgs {
  const DeviceList<int32_t>* rows;
  const int32_t* sampled_tokens;  // resolves pending tokens
  EmbeddingTable table;
  WeightMatrix matrix;  // if the table is packed
  Rotation rotation;
  bool accumulate;
  MatrixView out;
};
Kernel<EmbedArgs> get_embed_kernel();

struct RowRange {
  int first, count;
};

// out[i] = the sum of the rows in range i, or in[i] if there are no ranges.
struct GatherArgs {
  const DeviceList<RowRange>* ranges;
  MatrixView in;
  int columns;
  MatrixView out;
};
Kernel<GatherArgs> get_gather_kernel();

// ---- Attention

inline constexpr int kAttentionThreads = 128;
inline constexpr int kMaxHeadSize = 512;

// The softmax restarts every kSegmentPages pages, counted from position 0, and the segments'
// results are merged in order. The result is bit-identical whether a block computes one segment or
// all of them.
inline constexpr int kSegmentPages = 8;
inline constexpr int kSegmentTokens = kSegmentPages * kPageSize;

// A small task has up to 16 queries and one segment. A large task has any number of segments.
constexpr int count_attention_warpgroups(int width, bool is_large) {
  return is_large && width <= 128 ? 2 : 1;
}
constexpr int get_max_task_queries(int width, bool is_large) {
  return !is_large ? 16 : std::min(128, 128 * 128 / width);
}

// A partial result is a segment's numerators [width], its maximum score and its denominator.
constexpr int get_partial_floats(int width) { return width + 4; }

// The location of a token's key and value in the KV cache.
struct KvSlot {
  int page, position;
  int rope_offsets[kRopeAxisCount];  // see TokenSlot
};

// Computes one RoPE's columns of `cos_sin`: cosines [width], then sines [width]. The sine is
// negated for the first value of each pair. Grid: tokens.
struct CosSinArgs {
  const DeviceList<KvSlot>* slots;
  const float* frequencies;
  const int32_t* axes;  // see Rope; null if it has none
  int pairs, width;
  float magnitude;
  MatrixView cos_sin;
};
Kernel<CosSinArgs> get_cos_sin_kernel();

// One layer's KV cache. KvFormat describes each head of a page.
struct KvLayer {
  uint8_t* base;
  size_t page_bytes;
  int kv_heads, head_size;
  MatrixView cos_sin;
  int pairs;  // 0 without RoPE
};

// Returns the number of threads that load one head together.
constexpr int count_head_lanes(int width) { return width / 4 < kWarpSize ? width / 4 : kWarpSize; }

// Grid: (tokens, enough blocks for count_head_lanes() threads per KV head).
struct WriteKvArgs {
  KvLayer layer;
  const DeviceList<KvSlot>* slots;
  Norm key_norm;
  bool has_value_norm;
  MatrixView keys, values;
};
Kernel<WriteKvArgs> get_write_kv_kernel(KvFormat);

// A token that attends to the positions in [0, visible) that are within the layer's window.
struct QueryRow {
  int row, position, visible;
  int first_partial;  // index of the partial result of its segment 0, or -1 if it is not split
};

// A group of queries that read the same pages. For each KV head, query q is query head q %
// queries_per_kv of the QueryRow at index q / queries_per_kv.
struct AttentionTask {
  int first_query, query_count;
  int page_table;  // offset in AttentionArgs::pages
  int first_page, end_page;
  int min_position, max_position;  // of its rows
};

// Grid: tasks * KV heads * (width / get_block_columns()).
struct AttentionArgs {
  KvLayer layer;
  const DeviceList<AttentionTask>* tasks;
  const DeviceList<QueryRow>* query_rows;
  const DeviceList<int32_t>* pages;
  Norm query_norm;
  int queries_per_kv, window;
  float softmax_scale;  // includes log2(e), because the softmax uses exp2
  int stage_shift;      // log2 of the stage count; a stage holds one page's keys or values
  MatrixView queries, out;
  float* partials;  // [partial][query head][get_partial_floats()]
  const float* sinks;
  PositionScale position_scale;
};
Kernel<AttentionArgs> get_attention_kernel(KvFormat, bool is_large);

// Merges partial results into `out`. Grid: (tokens, enough blocks for four columns per thread).
struct MergeArgs {
  const DeviceList<QueryRow>* query_rows;
  const float* partials;
  const float* sinks;
  int query_heads, head_size, window;
  KvFormat format;
  MatrixView out;
};
Kernel<MergeArgs> get_merge_kernel();

// ---- Sampling

inline constexpr int kMaxSamplerThreads = 1024;  // its square limits the vocabulary size
inline constexpr int kMaxSampleRows = 256;  // per launch; the memory plan reserves logits for them

struct WordRange {
  int first, count;  // in SampleArgs::words
};

// The device form of a SampleTask. `history` is empty unless there are penalties.
struct SampleRow {
  uint64_t random;
  float temperature;  // 0 is greedy
  float top_p, min_p;
  int top_k;
  float presence_penalty, frequency_penalty, repetition_penalty;
  int prompt_length;
  WordRange history, biases, allowed;  // a bias is a token id followed by a float's bits
  int32_t given;
  int top_logprobs;   // see SamplingParams
  int first_logprob;  // output offset of its token, which its unsorted top tokens follow
  int slot;           // index of its token in SampleArgs::sampled_tokens
};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Grid: one block per SampleRow.
struct SampleArgs {
  const DeviceList<SampleRow>* sample_rows;
  const DeviceList<int32_t>* words;
  MatrixView logits, processed_logits;
  int vocab_size;
  TokenLogprob* logprobs;
  int32_t* sampled_tokens;
};
Kernel<SampleArgs> get_sample_kernel();

}  // namespace tiercel::cuda
