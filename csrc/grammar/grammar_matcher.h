// The interface that restricts a sequence's next token.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tiercel {

// Tells a GrammarMatcher which draft tokens to prepare bitmasks for.
struct DraftHint {
  std::vector<int32_t> likely_tokens;  // The grammar may not allow them.
  int max_draft_count = 0;
};

// One sequence's position in a grammar. One thread uses it at a time. The spans that it returns are
// valid until consume_tokens().
class GrammarMatcher {
 public:
  virtual ~GrammarMatcher() = default;

  // Returns false if get_draft_tokens() is empty whatever the hint.
  virtual bool supports_drafts() const { return true; }

  // Returns the tokens that probably come next: those hinted, then those that the grammar forces.
  virtual std::span<const int32_t> get_draft_tokens() const = 0;

  // Bit t % 32 of word t / 32 is set if token t may follow the first `draft_count` draft tokens.
  virtual std::span<const uint32_t> get_bitmask(int draft_count) const = 0;

  // Consumes tokens that the bitmasks allowed, and computes the next bitmasks. This may be slow,
  // and may throw std::runtime_error. With no tokens, it only replaces the drafts.
  virtual void consume_tokens(std::span<const int32_t> tokens, const DraftHint&) = 0;
};

}  // namespace tiercel
