#include "backends/cuda/sampler.h"

#include "backends/random.h"

namespace tiercel {
namespace {

// The kernel needs a thread count of at least the square root of the vocabulary size.
int get_thread_count(int vocab_size) {
  constexpr int kMaxThreads = cuda::kMaxSamplerThreads;
  if (vocab_size > kMaxThreads * kMaxThreads)
    throw std::invalid_argument("vocab_size (" + std::to_string(vocab_size) +
                                ") exceeds the GPU's maximum of " +
                                std::to_string(kMaxThreads * kMaxThreads));
  int threads = cuda::kWarpSize;
  while (threads < kMaxThreads && threads * threads < 8 * vocab_size) threads *= 2;
  return threads;
}

}  // namespace

CudaSampler::CudaSampler(cuda::Stream& stream)
    : stream_(stream), sampled_tokens_(stream.allocate<int32_t>(2 * cuda::kMaxSampleRows)) {}

void CudaSampler::append_tokens(std::span<const int32_t> tokens, std::vector<int32_t>& to) const {
  for (const int32_t token : tokens) {
    to.push_back(token >= 0 ? token
                            : make_pending_token(last_buffer_ * cuda::kMaxSampleRows +
                                                 get_pending_row(token)));
  }
}

void CudaSampler::sample(TensorView logits, std::span<const SampleTask> tasks,
                         std::span<Sample> out) {
  const int vocab_size = logits.column_count;
  std::vector<cuda::SampleRow> sample_rows;
  std::vector<int32_t> words;
  const auto append_words = [&](auto add) {
    const int first = int(words.size());
    add();
    return cuda::WordRange{first, int(words.size()) - first};
  };
  int logprob_count = 0;
  for (const SampleTask& task : tasks) {
    const SamplingParams& params = *task.params;
    const bool has_penalties = task.target_token == kNoToken &&
                               (params.has_repetition_penalty() || params.has_count_penalty());
    sample_rows.push_back({
        .random = get_random_bits(params.seed, params.choice_index, task.history.size()),
        .temperature = params.is_greedy() ? 0 : params.temperature,
        .top_p = params.top_p,
        .min_p = params.min_p,
        .top_k = params.top_k,
        .presence_penalty = params.presence_penalty,
        .frequency_penalty = params.frequency_penalty,
        .repetition_penalty = params.repetition_penalty,
        .prompt_length = task.prompt_length,
        .history = append_words([&] {
          append_tokens(task.history.first(has_penalties ? task.history.size() : 0), words);
        }),
        .biases = append_words([&] {
          for (const auto& [token, bias] : params.logit_bias) {
            words.insert(words.end(), {token, std::bit_cast<int32_t>(bias)});
          }
        }),
        .allowed = append_words([&] {
          words.insert(words.end(), task.token_bitmask.begin(), task.token_bitmask.end());
        }),
        .given = task.target_token,
        .top_logprobs = std::min(params.top_logprobs, vocab_size),
        .first_logprob = logprob_count,
        .slot = (1 - last_buffer_) * cuda::kMaxSampleRows + int(sample_rows.size()),
    });
    logprob_count += 1 + std::max(0, sample_rows.back().top_logprobs);
  }
  last_buffer_ = 1 - last_buffer_;

  const cuda::MatrixView rows = cuda::pad_to_bucket(logits.slice_rows(0, int(tasks.size())));
  auto* results = logprobs_.reserve<cuda::TokenLogprob>(logprob_count, stream_.handle());
  stream_.launch(cuda::get_sample_kernel(), {rows.count}, get_thread_count(vocab_size),
                 {stream_.stage<cuda::SampleRow>(sample_rows), stream_.stage<int32_t>(words), rows,
                  stream_.reserve_rows(processed_logits_, rows.count, pad_width(vocab_size)),
                  vocab_size, results, sampled_tokens_});
  stream_.download(
      results, logprob_count * sizeof *results,
      [sample_rows = std::move(sample_rows), out](const uint8_t* bytes) {
        for (size_t row = 0; row < sample_rows.size(); ++row) {
          const auto* logprobs =
              reinterpret_cast<const cuda::TokenLogprob*>(bytes) + sample_rows[row].first_logprob;
          Sample& sample = out[row] = {logprobs[0].token, logprobs[0].logprob, {}};
          for (int i = 1; sample.token != kNoToken && i <= sample_rows[row].top_logprobs; ++i) {
            sample.top.emplace_back(logprobs[i].token, logprobs[i].logprob);
          }
          std::ranges::sort(sample.top, is_more_likely);
        }
      });
}

}  // namespace tiercel
