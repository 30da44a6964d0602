#include "scheduler/snapshot_points.h"

#include <algorithm>
#include <ranges>

namespace tiercel {
namespace {

// A long prompt is often a document and a short question, and the next request has another
// question. It gets a snapshot kQuestionTokens before its end.
constexpr int kLongPromptTokens = 1024, kQuestionTokens = 256;

// Bounds the search for prompts that branch from a chunk, since thousands may wait.
constexpr int kMaxComparedPrompts = 128;

// Returns the position at which `other` would resume from the chunk's sequence, if that is within
// the chunk, or else 0.
int find_branch_position(const ScheduledChunk& chunk, const Sequence& other) {
  const Sequence& sequence = *chunk.sequence;
  const auto tokens = other.get_cache_prefix(other.next_output_position);
  if (other.kv.cache_namespace != sequence.kv.cache_namespace || int(tokens.size()) <= chunk.begin)
    return 0;
  // The tokens before the chunk are compared last, so that a long prompt takes linear time.
  const auto rest = sequence.get_cache_prefix(std::min(chunk.end + 1, sequence.length()));
  const int position =
      chunk.begin + count_common_prefix(rest.subspan(chunk.begin), tokens.subspan(chunk.begin));
  const bool is_within_chunk = chunk.begin < position && position <= chunk.end;
  return is_within_chunk && count_common_prefix(rest, tokens) == position ? position : 0;
}

}  // namespace

std::vector<SnapshotPoint> list_snapshot_points(const ScheduledChunk& chunk,
                                                const WaitingQueue& waiting) {
  const Sequence& sequence = *chunk.sequence;
  const int prompt_length = sequence.prompt_length();
  if (chunk.begin >= prompt_length) return {};

  // A repeated prompt computes its last token again, for the logits.
  std::vector<SnapshotPoint> points{{prompt_length - 1}, {sequence.kv.branch_position, true}};
  for (const int hint : sequence.request.snapshot_hints) points.push_back({hint});
  if (prompt_length - sequence.num_cached_tokens >= kLongPromptTokens)
    points.push_back({prompt_length - kQuestionTokens});
  for (const auto& [key, other] : waiting.by_size() | std::views::take(kMaxComparedPrompts)) {
    if (const int position = find_branch_position(chunk, *other))
      points.push_back({position, true});
  }
  return points;
}

}  // namespace tiercel
