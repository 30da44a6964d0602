// Sampling without sorting, with one block per row of logits.
//
// top_k finds its threshold by radix selection. top_p uses rejection sampling: it samples a token,
// and resamples among the more probable tokens if their mass already reaches top_p.
#include "backends/cuda/block.cuh"
#include "backends/random.h"

namespace tiercel::cuda {
namespace {

constexpr float kLog2E = 1.44269504f;

// A total order on tokens. A higher logit has a larger key, and a lower token id breaks ties.
using SortKey = unsigned long long;

DEVICE SortKey make_sort_key(int token, float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0f);  // -0 becomes 0
  return SortKey(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32_t(token);
}

DEVICE int get_key_token(SortKey key) { return int(~uint32_t(key)); }

DEVICE float get_key_logit(SortKey key) {
  const uint32_t bits = uint32_t(key >> 32);
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// The tokens whose key is at least `min_key`. It compares floats, which is faster than making keys.
struct TokenFilter {
  DEVICE explicit TokenFilter(SortKey min_key) {
    min_key = MaxOp()(min_key, make_sort_key(-1, -INFINITY));  // Smaller keys decode to NaN.
    min_logit = get_key_logit(min_key);
    last_tied_token = uint32_t(get_key_token(min_key));
  }

  DEVICE bool includes(int token, float logit) const {
    return (logit > min_logit) | ((logit == min_logit) & (uint32_t(token) <= last_tied_token));
  }

  float min_logit;
  uint32_t last_tied_token;
};

using Quad = FloatVector<4>;

DEVICE float get_max_logit(const Quad& quad) {
  return max_or_nan(max_or_nan(quad[0], quad[1]), max_or_nan(quad[2], quad[3]));
}

// One row of logits. Each thread reads every blockDim.x-th quad, which is four consecutive tokens.
// Tokens past the vocabulary have a logit of -infinity.
class LogitRow {
 public:
  DEVICE LogitRow(const float* values, int vocab_size) : values_(values), vocab_size_(vocab_size) {
    float thread_max = -INFINITY;
    int best_quad = 4 * threadIdx.x;
    for_each_quad([&](int first_token, const Quad& quad) {
      const float quad_max = get_max_logit(quad);
      if (quad_max > thread_max) best_quad = first_token;
      thread_max = max_or_nan(thread_max, quad_max);
    });
    const Quad quad = mask_quad(best_quad, load_quad(best_quad));
    int best_token = best_quad;
#pragma unroll
    for (int i = 3; i >= 0; --i) best_token = quad[i] == thread_max ? best_quad + i : best_token;
    // The GPU's canonical NaN has a clear sign bit, so its key exceeds that of every number.
    thread_key_ = make_sort_key(best_token, thread_max);
    const SortKey max_key = reduce_block(thread_key_, MaxOp());
    argmax = get_key_token(max_key), max_logit = get_key_logit(max_key);
  }

  // Calls body(token, logit) for this thread's tokens whose key is at least `min_key`, in order.
  template <class Body>
  DEVICE void for_each_token(SortKey min_key, Body body) const {
    const TokenFilter filter(min_key);
    for_each_quad([&](int first_token, const Quad& quad) {
      if (get_max_logit(quad) < filter.min_logit) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (filter.includes(first_token + i, quad[i])) body(first_token + i, quad[i]);
      }
    });
  }

  // Returns a threshold such that exactly `count` tokens have a key at or above it.
  DEVICE SortKey find_top_k_threshold(int count) const {
    __shared__ int histogram[256];
    // Each thread has a token with its thread_key_, so keys below the smallest need no counting.
    const SortKey lower_bound = count <= int(blockDim.x) ? ~reduce_block(~thread_key_, MaxOp()) : 0;
    SortKey prefix = 0;
    for (int shift = 56;; shift -= 8) {
      for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) histogram[digit] = 0;
      __syncthreads();
      for_each_token(MaxOp()(prefix, lower_bound), [&](int token, float logit) {
        const SortKey key = make_sort_key(token, logit);
        if ((key ^ prefix) >> shift < 256) atomicAdd(histogram + (key >> shift & 255), 1);
      });
      __syncthreads();
      int digit = 255;
      while (histogram[digit] < count) count -= histogram[digit--];
      const bool exact = histogram[digit] == count;
      prefix |= SortKey(digit) << shift;
      __syncthreads();
      if (exact) return MaxOp()(prefix, lower_bound);
    }
  }

  int argmax;
  float max_logit;  // NaN if any logit is

 private:
  DEVICE Quad load_quad(int first_token) const {
    return access_as<const Quad>(values_ + min(first_token, (vocab_size_ - 1) & -4));
  }

  DEVICE Quad mask_quad(int first_token, Quad quad) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) quad[i] = first_token + i < vocab_size_ ? quad[i] : -INFINITY;
    return quad;
  }

  // The loads of kBatch quads are in flight together, and only the last batch is masked.
  template <class Body>
  DEVICE void for_each_quad(Body body) const {
    constexpr int kBatch = 4;
    const int stride = 4 * blockDim.x;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < vocab_size_; first += kBatch * stride) {
      Quad quads[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) quads[n] = load_quad(first + n * stride);
      if (first + (kBatch - 1) * stride + 4 > vocab_size_) {
#pragma unroll
        for (int n = 0; n < kBatch; ++n) quads[n] = mask_quad(first + n * stride, quads[n]);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) body(first + n * stride, quads[n]);
    }
  }

  const float* const values_;
  const int vocab_size_;
  SortKey thread_key_;  // the largest of this thread's tokens
};

// Returns a thread index, sampled with probability proportional to `weight`.
DEVICE int sample_thread(float weight, uint64_t random) {
  __shared__ float warp_sums[kWarpSize];
  float inclusive_sum = weight;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float neighbor_sum = __shfl_up_sync(kFullWarpMask, inclusive_sum, distance);
    if (get_lane_id() >= distance) inclusive_sum += neighbor_sum;
  }
  if (get_lane_id() == kWarpSize - 1) warp_sums[get_warp_id()] = inclusive_sum;
  __syncthreads();
  float exclusive_sum = inclusive_sum - weight, total = 0;
  for (int warp = 0; warp < int(blockDim.x) / kWarpSize; ++warp) {
    if (warp == get_warp_id()) exclusive_sum += total;
    total += warp_sums[warp];
  }
  const bool reached = weight > 0 && exclusive_sum <= float(random >> 40) * 0x1p-24f * total;
  return reduce_block(reached ? int(threadIdx.x) : 0, MaxOp());
}

// Writes the logits after penalties, biases and the mask.
DEVICE void process_logits(const SampleArgs& args, const SampleRow& sample_row, const float* logits,
                           float* out) {
  const int32_t* words = args.words->items;
  const auto for_each_history_token = [&](int first, auto body) {
    __syncthreads();
    for (int i = first + threadIdx.x; i < sample_row.history.count; i += blockDim.x) {
      body(resolve_token(words[sample_row.history.first + i], args.sampled_tokens));
    }
  };
  const auto apply_repetition_penalty = [&](int token) {
    return logits[token] > 0 ? logits[token] / sample_row.repetition_penalty
                             : logits[token] * sample_row.repetition_penalty;
  };
  for (int i = 4 * threadIdx.x; i < args.vocab_size; i += 4 * blockDim.x) {
    access_as<float4>(out + i) = access_as<const float4>(logits + i);
  }
  // Threads with the same token store or add the same value, so their order does not matter.
  for_each_history_token(0, [&](int token) { out[token] = apply_repetition_penalty(token); });
  for_each_history_token(sample_row.prompt_length, [&](int token) {
    out[token] = apply_repetition_penalty(token) - sample_row.presence_penalty;
  });
  for_each_history_token(sample_row.prompt_length,
                         [&](int token) { atomicAdd(out + token, -sample_row.frequency_penalty); });
  __syncthreads();
  for (int i = 2 * threadIdx.x; i < sample_row.biases.count; i += 2 * blockDim.x) {
    const int32_t* bias = words + sample_row.biases.first + i;
    atomicAdd(out + bias[0], __uint_as_float(uint32_t(bias[1])));
  }
  __syncthreads();
  for (int token = threadIdx.x; sample_row.allowed.count && token < args.vocab_size;
       token += blockDim.x) {
    if (!(words[sample_row.allowed.first + token / 32] >> token % 32 & 1)) out[token] = -INFINITY;
  }
  __syncthreads();
}

DEVICE int sample_token(const SampleRow& sample_row, const float* values, const LogitRow& logit_row,
                        int vocab_size) {
  if (sample_row.temperature == 0) return logit_row.argmax;
  const float scale = kLog2E / sample_row.temperature;
  SortKey min_key = sample_row.top_k > 0 && sample_row.top_k < vocab_size
                        ? logit_row.find_top_k_threshold(sample_row.top_k)
                        : 0;
  const auto get_weight = [&](float logit) {
    return approximate_exp2((logit - logit_row.max_logit) * scale);
  };
  const auto apply_min_p = [&](float weight) { return weight >= sample_row.min_p ? weight : 0; };

  float nucleus_mass = 0;
  int token = kNoToken;
  for (uint64_t random = sample_row.random;; random += 2) {
    float thread_value = 0, thread_eligible_weight = 0;
    logit_row.for_each_token(min_key, [&](int, float logit) {
      const float weight = get_weight(logit);
      thread_value += weight, thread_eligible_weight += apply_min_p(weight);
    });
    const float mass = reduce_block(thread_value, SumOp());
    if (token == kNoToken) {
      nucleus_mass = sample_row.top_p * mass;
    } else if (mass < nucleus_mass) {
      return token;
    }
    // Sample a thread, then one of that thread's tokens.
    const int owner = sample_thread(thread_eligible_weight, splitmix64(random));
    const auto get_owner_token = [&](int n) {
      return 4 * (n / 4 * int(blockDim.x) + owner) + n % 4;
    };
    const int candidate_token = get_owner_token(threadIdx.x);
    const float logit = candidate_token < vocab_size ? values[candidate_token] : -INFINITY;
    const float weight =
        TokenFilter(min_key).includes(candidate_token, logit) ? apply_min_p(get_weight(logit)) : 0;
    token = get_owner_token(sample_thread(weight, splitmix64(random + 1)));
    if (sample_row.top_p >= 1 || token == logit_row.argmax) return token;
    min_key = make_sort_key(token, values[token]) + 1;
  }
}

// Returns the selected token, or kNoToken if the maximum logit is not finite.
DEVICE int select_token(const SampleArgs& args, const SampleRow& sample_row,
                        const LogitRow& raw_logits) {
  const float* logits = args.logits[blockIdx.x];
  if (sample_row.given != kNoToken) return sample_row.given;
  const bool is_unprocessed =
      sample_row.history.count + sample_row.biases.count + sample_row.allowed.count == 0;
  if (!is_unprocessed) process_logits(args, sample_row, logits, args.processed_logits[blockIdx.x]);
  const float* values = is_unprocessed ? logits : args.processed_logits[blockIdx.x];
  const LogitRow logit_row = is_unprocessed ? raw_logits : LogitRow(values, args.vocab_size);
  return fabsf(logit_row.max_logit) < INFINITY
             ? sample_token(sample_row, values, logit_row, args.vocab_size)
             : kNoToken;
}

KERNEL(kMaxSamplerThreads, 1) sample_tokens(ARGUMENTS(SampleArgs) args) {
  synchronize_with_previous_kernel();
  if (blockIdx.x >= args.sample_rows->count) return;
  const SampleRow& sample_row = args.sample_rows->items[blockIdx.x];
  const float* logits = args.logits[blockIdx.x];
  TokenLogprob* out = args.logprobs + sample_row.first_logprob;
  const LogitRow raw_logits(logits, args.vocab_size);
  const int token = fabsf(raw_logits.max_logit) < INFINITY
                        ? select_token(args, sample_row, raw_logits)
                        : kNoToken;

  float logprob = 0;
  if (token != kNoToken && sample_row.top_logprobs >= 0) {
    float thread_value = 0;
    raw_logits.for_each_token(0, [&](int, float logit) {
      thread_value += approximate_exp2((logit - raw_logits.max_logit) * kLog2E);
    });
    const float log_total = logf(reduce_block(thread_value, SumOp()));
    logprob = logits[token] - raw_logits.max_logit - log_total;
    __shared__ int top_count;
    if (threadIdx.x == 0) top_count = 0;
    if (sample_row.top_logprobs > 0) {
      const SortKey min_key = raw_logits.find_top_k_threshold(sample_row.top_logprobs);
      raw_logits.for_each_token(min_key, [&](int other, float logit) {
        out[1 + atomicAdd(&top_count, 1)] = {other, logit - raw_logits.max_logit - log_total};
      });
    }
  }
  if (threadIdx.x == 0) out[0] = {args.sampled_tokens[sample_row.slot] = token, logprob};
}

}  // namespace

Kernel<SampleArgs> get_sample_kernel() { return make_kernel(sample_tokens); }

}  // namespace tiercel::cuda
