// The single-threaded CPU kernels: one table of functions per instruction set.
//
// kernels.cpp is compiled once per instruction set, so it must not call an inline function with
// external linkage (std::min, pad_width, ...): the linker could keep a copy that the processor
// cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/op_params.h"
#include "backends/recurrent_ops.h"

namespace tiercel::cpu {

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kLogitBlockSize = 64;  // logits that the sampler reduces to one maximum or sum

// A diagonal transform followed by an orthogonal one: `prescale`, a Hadamard transform within each
// of `slice_count` equal slices, then a Hartley transform across the slices. It spreads outliers
// over the whole vector.
struct Rotation {
  int width;                   // a multiple of kWidthAlignment
  int slice_count;             // the odd factor of width
  const float* prescale;       // [width]
  const float* hartley_table;  // [slice_count / 2 + 1][slice_count]: normalized cosines, then sines
};

// The dequantization parameters of one vector.
struct RowScale {
  float scale;
  int32_t offset;  // the accumulator's initial value, which cancels the zero point
};

// Rotated int8 vectors.
struct QuantizedRows {
  const int8_t* values;    // [row_count][stride]
  const RowScale* scales;  // [row_count]
  size_t stride;
  int row_count;
};

// The dequantization parameters of one group of an unrotated q4 or fp4 layer's input.
struct GroupScale {
  float scale;
  int32_t
      offset;  // the initial value for dot_small(), which cancels the bias of the weights' codes
  float sum;   // of the group's values before quantization
};

// N = kWeightTileRows rows of a weight matrix. Each format lays out `values` as follows.
//   q8    uint8 [width / 4][N][4], stored as value + 128.
//         An input row is int8 [width] and its extension, with a RowScale.
//   bf16  bfloat16 [width / 2][N][2].
//         An input row is float [width], unless an extension replaces convert_bf16_input().
//   q4    float center_unit[N], then a block for each two groups: int8 [N][step, center, step,
//         center] and 4-bit codes [8][N][4], whose low nibbles are four columns before the high
//         ones. A weight is step * (code - 8) + center * center_unit.
//         Rotated: center_unit is 1, each code's weight is an int8, and an input row is as in q8.
//         Unrotated: an input row is int8 [width], then its GroupScales.
//   fp4   A block for each four groups: uint8 scale[N][4], and E2M1 codes in the layout of q4's.
//         A weight is decode_fp4_scale(scale) * 2 * the code's value.
//         An input row is as in unrotated q4, with groups of kFp4GroupSize.
struct WeightTile {
  const uint8_t* values;
  const float* scales;  // [kWeightTileRows]
  const float* bias;    // [kWeightTileRows] or null
  int width;
  WeightFormat format = WeightFormat::kQ8;
  // pack_rows() wrote the tile. Any other q8 tile has no bound on its lanes' norms, and takes input
  // rows without an extension.
  bool is_packed = false;
};

inline constexpr int kLoraBlockRows = kWeightTileRows / 2;

// kWeightTileRows rows of a LoRA adapter's lora_b, as two blocks of kLoraBlockRows. In a fused
// matrix, such as the queries, keys and values, a block is nonzero only in the columns of its own
// part, and only those are stored.
struct LoraTile {
  // float scales[kWeightTileRows], then int8 [block][rank / 4][kLoraBlockRows][4]
  const uint8_t* bytes;
  int size;                  // of `bytes`, which the next tile follows
  int rank;                  // the stored columns, a multiple of 4
  const int* first_columns;  // [block]
};

// The bytes that the calling thread is expected to read next.
struct PrefetchRange {
  const uint8_t* begin;
  size_t size;
};

// One KV head of one page starts with this header, which is followed by
//   keys    uint8 [width / 4][kPageSize][4], stored as value + 128. 16-bit keys are followed by
//           their rounding residuals in units of 1/256, in the same layout.
//   values  int8 [slice][token / 4][dim][token % 4], in slices of up to kValueSliceWidth dims.
struct PageHeader {
  float key_scale[kPageSize];
  float value_scale_log2[kPageSize];
  float value_scale_inverse[kPageSize];
};

inline constexpr int kValueSliceWidth = kWeightTileRows;  // Attention multiplies a slice as a tile.
inline constexpr int kMaxHeadWidth = 4096;

// The parameters for normalizing, position-encoding and quantizing one layer's queries or keys.
struct HeadParams {
  int head_size, width;  // `width` is head_size padded to a power of two, at least 32.
  bool use_16bit_keys;
  size_t head_bytes;            // the size of one KV head in a page
  const Norm* norm;             // not applied if it has no weight
  int rope_pair_count;          // 0 without a rope
  bool has_value_norm = false;  // see AttentionParams; only write_kv() reads it
};

// One KV head of one layer. In page p it starts at base + p * page_stride.
struct KvHeadView {
  uint8_t* base;
  size_t page_stride;
  int width;
  bool use_16bit_keys;
};

// One query head of one token.
struct Query {
  const int32_t* pages;         // its sequence's page table
  int window_start, visible;    // It attends to positions [window_start, visible).
  const float* values;          // [head_size]
  const float* cos_sin;         // [2][width], or null without a rope
  float* output;                // [head_size]
  const float* sink = nullptr;  // its element of AttentionParams::sinks, or null
};

// The floats of `state` that attend() needs for each query. `state` must be aligned to a cache
// line.
inline constexpr int kAttentionStateFloats = 48;

// The softmax restarts at each multiple of this many pages, so threads can share one sequence. The
// segments are at absolute positions, and are merged in order whichever threads computed them.
inline constexpr int kSegmentPages = 8;

struct SoftmaxTotal {
  float maximum;      // the base-2 score whose weight is the instruction set's kMaxUnsignedOperand
  float denominator;  // 0 if the query attends to no position of the range
};

// The softmax of some queries over a range of positions, before the division.
struct PartialAttention {
  float* numerators;     // [query count][width]
  SoftmaxTotal* totals;  // [query count]
};

// One token's row of each tensor of a RecurrentOps operation.
struct RecurrentRow {
  const float* inputs[2];
  const float* gates;
  float* out;  // null, as is `gates`, for a token that is replayed
};

inline constexpr int kMaxRecurrentRows = 32;

// Consecutive tokens of one sequence, and one independent part of a layer's state.
struct RecurrentChunk {
  const RecurrentRow* rows;
  int row_count;              // in [1, kMaxRecurrentRows]
  const float* source_state;  // before the tokens
  float* destination_state;   // after them; may equal source_state
  float* scratch;             // [kernel_size - 1 + row_count][the part's convolution channels]
};

struct Kernels {
  const char* isa;
  int zero_point;           // RowScale::offset is -zero_point times the sum of the row.
  int matmul_row_multiple;  // matmul() is most efficient if the row count is a multiple of this.

  // Writes the rotation of `values` [width] to `out`, and overwrites `values`.
  void (*rotate)(const Rotation&, float* values, float* out);

  // Rotates `values` [width] and quantizes it into `out`. Uses `scratch` [2 * width]. The result is
  // the same on every instruction set, so packed weights are portable.
  RowScale (*quantize)(const Rotation&, const float* values, float* scratch, int8_t* out);

  // Makes the result of quantize() an input row of a rotated format. It appends at most
  // get_input_extension_bytes() to `row`, whose first `width` bytes it does not change.
  void (*extend_input)(WeightFormat, int width, int8_t* row);
  size_t (*get_input_extension_bytes)(WeightFormat, int width);

  // These quantize `values` [width] into `out`, as an input row of unrotated q4 or of fp4.
  void (*quantize_q4_input)(const float* values, int width, int8_t* out);
  void (*quantize_fp4_input)(const float* values, int width, int8_t* out);

  // Writes `values` [width] to `out` [4 * width], as one row of a bf16 layer's input.
  void (*convert_bf16_input)(const float* values, int width, int8_t* out);

  // Writes a q4 tile, starting with its scales, from `columns` [width][kWeightTileRows]. Uses
  // `scratch` [width].
  void (*pack_q4_tile)(WeightFormat, const float* columns, int width, float* scratch,
                       uint8_t* tile);

  // Normalizes x [padded_width] in place. Its values from index `width` on must be zero.
  void (*normalize)(const Norm&, int width, int padded_width, float* x);

  // x [padded_width] = softcap * tanh(x / softcap).
  void (*apply_softcap)(float softcap, int padded_width, float* x);

  // out [padded_width] = Epilogue::kGeGlu of gate_up [2 * padded_width], a gated layer's output.
  void (*apply_geglu)(const float* gate_up, int padded_width, float* out);

  // out[row][0:kWeightTileRows] = epilogue(x[row] . tile + addend[row]), where `addend` is
  // [rows][kWeightTileRows] or null. A row's result does not depend on the other rows.
  void (*matmul)(const WeightTile&, const QuantizedRows& x, const float* addend, Epilogue,
                 float* out, size_t out_stride, PrefetchRange);

  // Returns the most rows for which matmul() is bound by memory and reads a tile in one pass. Its
  // PrefetchRange should then start `streaming_prefetch_bytes` after the start of the tile.
  int (*get_max_streaming_rows)(WeightFormat);
  size_t streaming_prefetch_bytes;

  // out[i] = rows[i] . x, where `rows` is [count][width], stored as value + 128, and `count` is a
  // multiple of 4.
  void (*dot_rows)(const uint8_t* rows, int count, int width, const int8_t* x, int32_t offset,
                   float* out);

  // out[row][0:kWeightTileRows] = x[row] . tile, where x is stored as value + 128 and its offsets
  // are unused.
  void (*expand_lora)(const LoraTile&, const QuantizedRows& x, float* out);

  // Stores a token's keys and values [head_count][head_size] in one slot of a page. The values of
  // four consecutive slots share 32-bit words, so one thread must write all four.
  void (*write_kv)(const HeadParams&, const float* cos_sin, const float* keys, const float* values,
                   int head_count, uint8_t* page, int slot);

  // Quantizes the queries, multiplied by `factor`, into the rows that attend() takes.
  void (*quantize_queries)(const HeadParams&, const Query*, int count, float factor,
                           int8_t* quantized, RowScale* scales);

  // Applies the inverse rotation to the normalized rows, and writes each query's output.
  void (*write_outputs)(const HeadParams&, const float* rotated, const Query*, int count);

  // Writes the terms of softmax2(q[i] . K) V, with base-2 exponentials, for the positions in one
  // segment. Adjacent queries that share a page read it once. Pages are accumulated in position
  // order, so a result depends only on its query and that query's keys and values.
  //
  // With 16-bit keys, a query's row is its quantized values, their residuals, and the quantized
  // values again. The offsets for the last two parts follow the RowScales of all the first parts.
  void (*attend)(const KvHeadView&, const QuantizedRows& quantized_queries, const Query* queries,
                 int segment, float* state, PartialAttention out);

  // Adds `next`, the segment after those in `sum`, to `sum`.
  void (*merge_attention)(PartialAttention next, int query_count, int width, PartialAttention sum);

  // Divides the numerators in place, by their denominators plus the weights of the queries' sinks.
  void (*normalize_attention)(const Query*, int query_count, int width, PartialAttention sum);

  // Runs one value head of RecurrentOps::run_delta_net().
  void (*advance_delta_net)(const DeltaNetParams&, int head, const RecurrentChunk&);

  // Runs channels [first, first + width) of RecurrentOps::run_short_conv().
  void (*advance_short_conv)(const ShortConvParams&, int channel_count, int first, int width,
                             const RecurrentChunk&);

  // x[i] *= sigmoid(gates[is_scalar ? 0 : i]) for i below `width`.
  void (*apply_sigmoid_gate)(const float* gates, bool is_scalar, int width, float* x);

  // maxima[b] = the maximum of block b, where a block is kLogitBlockSize values.
  void (*compute_block_maxima)(const float* values, int block_count, float* maxima);

  // weights = 2^((logits - max_logit) * scale), and sums[b] = the sum of block b of the weights.
  void (*compute_block_exp2)(const float* logits, int block_count, float max_logit, float scale,
                             float* weights, float* sums);
};

}  // namespace tiercel::cpu
