// Compiled once per instruction set; the build defines the three TIERCEL_ISA_* macros.
#include "backends/cpu/kernels.h"

#include "backends/cpu/attention.h"
#include "backends/cpu/attention_merge.h"
#include "backends/cpu/head_vector.h"
#include "backends/cpu/lora_kernels.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/recurrent_kernels.h"
#include "backends/cpu/rowwise.h"

#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
#include "backends/cpu/attention_small_sums.h"
#endif

namespace tiercel::cpu {
namespace {

void copy_floats(const float* values, int width, int8_t* out) {
  __builtin_memcpy(out, values, width * sizeof(float));
}

}  // namespace

extern const Kernels TIERCEL_ISA_TABLE = {
    .isa = TIERCEL_ISA_NAME,
    .zero_point = kZeroPoint,
    .matmul_row_multiple = 6,
    .rotate = rotate,
    .quantize = quantize,
    .extend_input = extend_input,
    .get_input_extension_bytes = get_input_extension_bytes,
    .quantize_q4_input = quantize_4bit_input<WeightFormat::kQ4Unrotated>,
    .quantize_fp4_input = quantize_4bit_input<WeightFormat::kFp4>,
    .convert_bf16_input = copy_floats,
    .pack_q4_tile = pack_q4_tile,
    .normalize = normalize,
    .apply_softcap = apply_softcap,
    .apply_geglu = apply_geglu,
    .matmul = matmul,
    .get_max_streaming_rows = get_max_streaming_rows,
    .streaming_prefetch_bytes = kHasSmallSums ? kQ4BlockBytes : 4096,  // for Zen 3, and Zen 5
    .dot_rows = dot_rows,
    .expand_lora = expand_lora,
    .write_kv = write_kv,
    .quantize_queries = quantize_queries,
    .write_outputs = write_outputs,
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
    .attend = attend_with_small_sums,
#else
    .attend = attend,
#endif
    .merge_attention = merge_attention,
    .normalize_attention = normalize_attention,
    .advance_delta_net = advance_delta_net,
    .advance_short_conv = advance_short_conv,
    .apply_sigmoid_gate = apply_sigmoid_gate,
    .compute_block_maxima = compute_block_maxima,
    .compute_block_exp2 = compute_block_exp2,
};

}  // namespace tiercel::cpu
