#include "engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace tiercel {
namespace {

// Mid-stream tokens are flushed at most this often, which a reader does not perceive.
constexpr std::chrono::milliseconds kFlushInterval{25};

// Returns "name (value)", for an error message.
std::string describe_value(const std::string& name, int64_t value) {
  return name + " (" + std::to_string(value) + ")";
}

void require_at_least(const char* name, int value, int minimum) {
  if (value >= minimum) return;
  throw std::invalid_argument(describe_value(name, value) + " must be at least " +
                              std::to_string(minimum));
}

const EngineConfig& validate_config(const EngineConfig& config, const ModelWeights& weights) {
  require_at_least("max_model_len", config.max_model_len, 1);
  require_at_least("max_num_batched_tokens", config.max_num_batched_tokens, 1);
  require_at_least("max_num_seqs", config.max_num_seqs, 1);
  if (weights.kv_layout.state.slot_size > 0)
    require_at_least("state_slot_count", config.state_slot_count, 1);
  if (config.draft_token_count < 0 || config.draft_token_count > kMaxModelDrafts) {
    throw std::invalid_argument(describe_value("draft_token_count", config.draft_token_count) +
                                " must be from 0 to " + std::to_string(kMaxModelDrafts));
  }
  const int min_page_count = count_required_pages(
      weights.kv_layout.groups, kPageSize, config.max_num_batched_tokens, config.max_model_len);
  if (config.page_count < min_page_count) {
    throw std::invalid_argument(describe_value("max_model_len", config.max_model_len) + " needs " +
                                std::to_string(min_page_count) + " KV pages, more than " +
                                describe_value("page_count", config.page_count));
  }
  const int position_count = weights.config.position_count;
  if (position_count > 0 && config.max_model_len > position_count) {
    throw std::invalid_argument(describe_value("max_model_len", config.max_model_len) +
                                " exceeds " +
                                describe_value("max_position_embeddings", position_count));
  }
  return config;
}

void validate_image(const ImageSpan& span, const ModelWeights& weights,
                    const EngineConfig& config) {
  const ImageInputConfig& images = weights.config.images;
  const int width = weights.config.hidden_size * (1 + images.deepstack_layer_count);
  if (span.width != width) {
    throw std::invalid_argument(describe_value("the width of an image's embeddings", span.width) +
                                " must be " + std::to_string(width));
  }
  if (!images.is_bidirectional()) return;
  const auto require_at_most = [&](const char* name, int limit) {
    if (span.token_count() <= limit) return;
    throw std::invalid_argument(describe_value("an image's token count", span.token_count()) +
                                " exceeds " + describe_value(name, limit) +
                                ", and this model attends to an image as a whole");
  };
  require_at_most("--step-tokens", config.max_num_batched_tokens);
  // The kernels would limit attention to later tokens by the window too, unlike the reference.
  for (const KvGroupSpec& group : weights.kv_layout.groups) {
    if (group.window > 0) require_at_most("sliding_window", group.window);
  }
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, ModelWeights weights, const EngineConfig& config,
               std::optional<DraftModelSpec> draft)
    : config_(validate_config(config, weights)),
      scheduler_({config.page_count,
                  kPageSize,
                  config.max_num_batched_tokens,
                  config.max_num_seqs,
                  weights.config.is_encoder,
                  weights.kv_layout.groups,
                  {config.state_slot_count},
                  weights.config.images.is_bidirectional()}),
      runner_(std::move(backend), std::move(weights), config, std::move(draft), scheduler_,
              bitmask_pool_),
      thread_(&Engine::run_step_loop, this) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  work_available_.notify_one();
  thread_.join();
}

void Engine::submit_request(Request request) {
  const ModelConfig& model = weights().config;
  if (request.prompt.empty()) throw std::invalid_argument("the prompt is empty");
  require_at_least("max_tokens", request.max_tokens, 0);
  if (request.prompt.size() + (request.max_tokens > 0) > size_t(config_.max_model_len)) {
    throw std::invalid_argument(describe_value("the prompt length", request.prompt.size()) +
                                (request.max_tokens > 0 ? " plus one output token" : "") +
                                " exceeds " +
                                describe_value("max_model_len", config_.max_model_len));
  }
  if (request.pooling == Pooling::kNone && !model.has_lm_head) {
    throw std::invalid_argument("the model has no lm_head, so it cannot generate tokens");
  }
  if (model.token_type_count < 2) request.second_segment_start = INT32_MAX;
  validate_tokens(request.prompt, model.vocab_size);
  for (const ImageSpan& span : request.images.spans()) validate_image(span, weights(), config_);
  request.sampling.validate(model.vocab_size);
  if (request.grammar_state && int(request.grammar_state->matcher->get_bitmask(0).size()) !=
                                   ceil_div(model.vocab_size, 32)) {
    throw std::invalid_argument("the grammar was not compiled for " +
                                describe_value("the model's vocab_size", model.vocab_size));
  }
  request.max_tokens =
      std::min(request.max_tokens, config_.max_model_len - int(request.prompt.size()));

  const std::lock_guard lock(mutex_);
  commands_.emplace_back(std::move(request));
  ++queued_request_count_;
  work_available_.notify_one();
}

void Engine::cancel_request(uint64_t id) {
  const std::lock_guard lock(mutex_);
  commands_.emplace_back(id);
  work_available_.notify_one();
}

void Engine::add_lora_weights(LoraAdapter& adapter, const Linear& matrix, const LoraWeights& lora) {
  if (adapter.serial == 0) {
    const std::lock_guard lock(mutex_);
    adapter.serial = ++adapter_count_;
  }
  const std::lock_guard lock(runner_.backend());
  adapter.weights[&matrix] = runner_.backend().pack_lora(matrix, lora);
}

std::vector<EngineOutput> Engine::drain_outputs() {
  const std::lock_guard lock(mutex_);
  if (exception_) std::rethrow_exception(exception_);
  event_fd_.clear();
  return std::exchange(outputs_, {});
}

EngineStats Engine::get_stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.num_waiting += queued_request_count_;
  if (step_start_time_) {
    stats.step_seconds = std::chrono::duration<double>(Clock::now() - *step_start_time_).count();
  }
  return stats;
}

void Engine::run_step_loop() {
  pthread_setname_np(pthread_self(), "tiercel-step");
  try {
    std::vector<EngineOutput> outputs;
    bool is_blocked = false;
    while (wait_for_work(outputs, is_blocked)) is_blocked = !runner_.execute_step(outputs);
    runner_.complete_step(outputs);
  } catch (...) {
    const std::lock_guard lock(mutex_);
    exception_ = std::current_exception();
    event_fd_.set();
  }
  throttle_.set_has_foreground(false);
}

void Engine::on_bitmask_ready() {
  const std::lock_guard lock(mutex_);
  has_new_bitmask_ = true;
  work_available_.notify_one();
}

// The caller must hold mutex_.
void Engine::flush_outputs() {
  if (!outputs_.empty()) event_fd_.set();
  flush_policy_ = FlushPolicy::kWithNextFlush;
  last_flush_time_ = Clock::now();
}

// The caller must hold mutex_.
void Engine::publish_outputs(std::vector<EngineOutput>& outputs) {
  for (EngineOutput& output : outputs) {
    flush_policy_ = std::max(flush_policy_, output.flush_policy);
    outputs_.push_back(std::move(output));
  }
  outputs.clear();
  if (flush_policy_ == FlushPolicy::kImmediate ||
      (flush_policy_ == FlushPolicy::kCoalesced &&
       Clock::now() - last_flush_time_ >= kFlushInterval)) {
    flush_outputs();
  }
  static_cast<StepStats&>(stats_) = runner_.stats();
  stats_.num_running = int(scheduler_.running().size());
  stats_.num_waiting = scheduler_.waiting_count();
  const PagePool& pool = scheduler_.kv_cache().page_pool();
  stats_.num_used_pages = pool.size() - pool.available_count();
  stats_.num_preemptions = scheduler_.preemption_count();
}

void Engine::apply_commands(std::vector<Command> commands) {
  for (Command& command : commands) {
    if (auto* request = std::get_if<Request>(&command)) {
      scheduler_.add_request(std::move(*request));
    } else {
      scheduler_.cancel_request(std::get<uint64_t>(command));
    }
  }
}

// Publishes the last step's outputs and waits until there is work. If `is_blocked`, nothing can run
// until a command or a bitmask arrives. Returns false if the engine is stopping.
bool Engine::wait_for_work(std::vector<EngineOutput>& outputs, bool is_blocked) {
  std::unique_lock lock(mutex_);
  if (step_start_time_) throttle_.record_step(*step_start_time_);
  step_start_time_.reset();
  while (!is_stopping_) {
    if (std::exchange(has_new_bitmask_, false) || !commands_.empty()) is_blocked = false;
    if (!commands_.empty()) {
      std::vector<Command> commands = std::exchange(commands_, {});
      const int request_count = queued_request_count_;
      lock.unlock();  // Adding thousands of prompts must not block the node's event loop.
      apply_commands(std::move(commands));
      lock.lock();
      queued_request_count_ -= request_count;
    }
    publish_outputs(outputs);
    throttle_.set_has_foreground(scheduler_.has_foreground());
    if (runner_.has_step_in_flight() || (!scheduler_.is_idle() && !is_blocked)) {
      if (const Clock::duration delay = throttle_.get_delay(); delay > delay.zero()) {
        work_available_.wait_for(lock, delay);
        continue;
      }
      step_start_time_ = Clock::now();
      return true;
    }
    flush_outputs();
    work_available_.wait(lock,
                         [&] { return is_stopping_ || has_new_bitmask_ || !commands_.empty(); });
  }
  return false;
}

}  // namespace tiercel
